"""Slurm's commands, and what they print."""

import os
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from torchkiln import process
from torchkiln.errors import ToolFailed, Unavailable
from torchkiln.runtime.mounts import path_variables
from torchkiln.waiting import waiting_for

_OVER = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT UNKNOWN"
_VARIABLES = {
    "--account": "SBATCH_ACCOUNT",
    "--gpus-per-node": "SBATCH_GPUS_PER_NODE",
    "--gres": "SBATCH_GRES",
    "--job-name": "SBATCH_JOB_NAME",
    "--mem": "SBATCH_MEM_PER_NODE",
    "--output": "SBATCH_OUTPUT",
    "--partition": "SBATCH_PARTITION",
    "--time": "SBATCH_TIMELIMIT",
}
_OF_A_JOB = re.compile(
    r"SLURM_(?!CONF|JWT|CLUSTERS$|TIME_FORMAT|MPI_TYPE|EXIT_)\w+|SLURMD_\w+|SRUN_(DEBUG|CPUS_PER_TASK)|PMIX?_(?!MCA)\w+"
    r"|((APPTAINER|SINGULARITY)ENV_)?(CUDA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK"
    r"|MASTER_(ADDR|PORT)|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|TORCHELASTIC_\w+|KILN_\w+"
)
TIMED_OUT = 124
"""timeout(1) exits with this code too."""


@dataclass(frozen=True)
class Status:
    state: str
    reason: str = ""
    code: int | None = None

    @property
    def over(self) -> bool:
        return self.state in _OVER.split()

    @property
    def exit_code(self) -> int:
        """Slurm gives 0 for a job that timed out or was cancelled."""
        if self.state in ("TIMEOUT", "DEADLINE"):
            return TIMED_OUT
        return self.code or {"COMPLETED": 0, "CANCELLED": 143}.get(self.state, ToolFailed.exit_code)


def available() -> bool:
    return shutil.which("sbatch") is not None


def _ask(
    program: str, *arguments: str | Path, cluster: str = "", without: Collection[str] = ()
) -> process.ProcessResult:
    if not shutil.which(program):
        hint = "run this on the cluster's login node; `submit --script-only` needs no Slurm"
        raise Unavailable(f"Slurm's {program} is not on PATH", hint)
    # These would change what the commands print, or which jobs they act on.
    env = {name: value for name, value in os.environ.items() if not re.match("S(QUEUE|INFO|ACCT|CANCEL)_", name)}
    with waiting_for(f"Slurm's {program}"):
        return process.capture(
            [program, *([f"--clusters={cluster}"] if cluster else []), *arguments],
            env={name: value for name, value in env.items() if name not in without},
        )


def _of_the_outer_job() -> list[str]:
    """Return the variables that describe the job which we run in, and would mislead one that is submitted from it."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return []
    in_its_folder = re.compile(rf"(?<!\d){re.escape(job)}(?!\d)[^/]*(/[^/]*)?$")
    folders = [name for name, path in path_variables(os.environ).items() if in_its_folder.search(path)]
    return [name for name in os.environ if _OF_A_JOB.fullmatch(name)] + folders


def submit(script: Path) -> tuple[str, str]:
    """Submit a script, and return the job's id with its cluster, which is empty for the local one."""
    # A variable would win over the script's own line.
    text = script.read_text(encoding="utf-8")
    overriding = [name for flag, name in _VARIABLES.items() if f"#SBATCH {flag}=" in text]
    done = _ask("sbatch", "--parsable", script, without=overriding + _of_the_outer_job())
    # Some sites print a banner first.
    if done.code or not (ids := re.findall(r"^(\d+)(?:;([\w.-]+))?$", done.stdout, re.MULTILINE)):
        hint = "correct that option; `--script-only` shows the script, and torchkiln.toml can change the site's profile"
        raise ToolFailed("Slurm did not take the job", hint, f"{done.stdout}\n{done.stderr}".strip())
    return ids[-1][0], ids[-1][1]


def cancel(job: str, cluster: str) -> None:
    _ask("scancel", job, cluster=cluster).require(f"cancelling job {job}")


def queued(cluster: str) -> dict[str, Status]:
    """Return the user's jobs that the controller still knows, in one request. An array counts as one."""
    done = _ask(
        "squeue", "--noheader", "--all", f"--user={os.getuid()}", "--states=all", "--format=%F|%T|%r", cluster=cluster
    )
    rows = [line.split("|", 2) for line in done.require("asking Slurm for jobs").stdout.splitlines() if "|" in line]
    jobs = [(job, Status(state, "" if reason == "None" else reason)) for job, state, reason in rows]
    return dict(sorted(jobs, key=lambda pair: (not pair[1].over, pair[1].state != "COMPLETED")))


def outcome(job: str, cluster: str) -> Status | None:
    """Return how a job ended. The controller remembers that for some minutes, and accounting for good."""
    shown = _ask("scontrol", "--oneliner", "show", "job", job, cluster=cluster).stdout
    rows = re.findall(r"\bJobState=(\w+) .*?\bExitCode=(\d+):(\d+)", shown)
    if not rows and shutil.which("sacct"):
        listed = _ask(
            "sacct",
            "--noheader",
            "--allocations",
            "--parsable2",
            "--format=state,exitcode",
            f"--jobs={job}",
            cluster=cluster,
        )
        rows = re.findall(r"^(\w+).*\|(\d+):(\d+)$", listed.stdout, re.MULTILINE)
    ends = [Status(state, code=128 + int(signal) if int(signal) else int(code)) for state, code, signal in rows]
    return max(ends, key=lambda end: end.state != "COMPLETED", default=None)


def script_of(job: str, cluster: str) -> str:
    """Return a job's script, with its comment and command, which are all that an interactive job has."""
    shown = _ask("scontrol", "show", "job", job, cluster=cluster).require(f"asking Slurm about job {job}").stdout
    return shown + _ask("scontrol", "write", "batch_script", job, "-", cluster=cluster).stdout


def partition_listing() -> str:
    return _ask("sinfo", "--noheader", "--exact", "--format=%P|%l|%G").require("asking Slurm for partitions").stdout
