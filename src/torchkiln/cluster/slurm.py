"""Slurm's commands, and what they print."""

import os
import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from torchkiln.cluster.arrays import parse_indices
from torchkiln.runtime.mounts import path_variables
from torchkiln.runtime.patterns import PATTERNS
from torchkiln.system import process
from torchkiln.system.errors import ToolFailed, Unavailable
from torchkiln.system.files import fingerprint
from torchkiln.system.waiting import waiting_for

_OVER = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT UNKNOWN"
_VARIABLES = {
    "--account": "SBATCH_ACCOUNT",
    "--array": "SBATCH_ARRAY_INX",
    "--constraint": "SBATCH_CONSTRAINT",
    "--gpus": "SBATCH_GPUS",
    "--gpus-per-node": "SBATCH_GPUS_PER_NODE",
    "--gres": "SBATCH_GRES",
    "--job-name": "SBATCH_JOB_NAME",
    "--mem": "SBATCH_MEM_PER_NODE",
    "--open-mode": "SBATCH_OPEN_MODE",
    "--output": "SBATCH_OUTPUT",
    "--partition": "SBATCH_PARTITION",
    "--qos": "SBATCH_QOS",
    "--signal": "SBATCH_SIGNAL",
    "--time": "SBATCH_TIMELIMIT",
}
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
        """Return the code for `submit --wait`. Slurm's own is 0 for a job that timed out or was cancelled."""
        if self.state in ("TIMEOUT", "DEADLINE"):
            return TIMED_OUT
        return self.code or {"COMPLETED": 0, "CANCELLED": 143}.get(self.state, ToolFailed.exit_code)


Tasks = dict[int | None, Status]
"""This has the status of each task of an array. Any other job has the one task None."""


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
    names = (name for name in os.environ if re.search(PATTERNS["of_a_job"], name))
    return [name for name in names if not re.search(PATTERNS["of_the_user"], name)] + folders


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


def queued(cluster: str, users: Collection[int]) -> dict[str, Tasks]:
    """Return these users' jobs that the controller still knows, in one request."""
    owners = ",".join(map(str, sorted(users)))
    options = ("--noheader", "--all", "--array", f"--user={owners}", "--states=all", "--format=%i|%T|%r")
    listed = _ask("squeue", *options, cluster=cluster).require("asking Slurm for jobs").stdout
    jobs: dict[str, Tasks] = {}
    for job, tasks, state, reason in re.findall(r"(?m)^(\d+)_?([^|\n]*)\|(\w+)\|(.*)$", listed):
        jobs.setdefault(job, {}).update(_for_each(tasks, Status(state, "" if reason == "None" else reason)))
    return jobs


def outcome(job: str, cluster: str) -> Tasks:
    """Return how a job's tasks ended, which the controller remembers for some minutes."""
    shown = _ask("scontrol", "--oneliner", "show", "job", job, cluster=cluster).stdout
    return _ends(re.findall(r"(?m)^(?:.*?\bArrayTaskId=(\S+))?.*?\bJobState=(\w+) .*?\bExitCode=(\d+):(\d+)", shown))


def accounted(jobs: Sequence[str], cluster: str) -> dict[str, Tasks]:
    """Return the endings that accounting has for these jobs, in one request. It can lag, or lose a job's end."""
    if not (jobs and shutil.which("sacct")):
        return {}
    options = ("--noheader", "--allocations", "--parsable2", "--format=jobid%9999,state,exitcode")
    listed = _ask("sacct", *options, f"--jobs={','.join(jobs)}", cluster=cluster).stdout
    found: dict[str, Tasks] = {}
    for job, tasks, state, code, signal in re.findall(r"(?m)^(\d+)_?([^|\n]*)\|([A-Z_]+).*\|(\d+):(\d+)$", listed):
        if Status(state).over:
            found.setdefault(job, {}).update(_ends([(tasks, state, code, signal)]))
    return found


@cache
def controller(cluster: str) -> str:
    """Return a short name for the Slurm that answers here, or nothing if it does not say."""
    shown = _ask("scontrol", "show", "config", cluster=cluster).stdout if shutil.which("scontrol") else ""
    facts = re.findall(r"(?m)^(?:ClusterName|SlurmctldPort|StateSaveLocation) *= *(.*)", shown)
    return fingerprint(facts)[:12] if facts else ""


def _ends(rows: list[tuple[str, str, str, str]]) -> Tasks:
    ends: Tasks = {}
    for tasks, state, code, signal in rows:
        ends |= _for_each(tasks, Status(state, code=128 + int(signal) if int(signal) else int(code)))
    return ends


def _for_each(tasks: str, status: Status) -> Tasks:
    """Give the status to each task in a list of Slurm's, which is cut short if the waiting tasks are many."""
    listed = re.match(r"\[?((\d+(-\d+(:\d+)?)?(,|(?=[]%]|$)))*)", tasks)
    indices = listed[1].rstrip(",") if listed else ""
    return dict.fromkeys(parse_indices(indices) if indices else [None], status)


def script_of(job: str, cluster: str) -> str:
    """Return a job's script, with its comment and command, which are all that an interactive job has."""
    shown = _ask("scontrol", "show", "job", job, cluster=cluster).require(f"asking Slurm about job {job}").stdout
    return shown + _ask("scontrol", "write", "batch_script", job, "-", cluster=cluster).stdout


def partition_listing() -> str:
    return _ask("sinfo", "--noheader", "--exact", "--format=%P|%l|%G").require("asking Slurm for partitions").stdout


def configuration() -> str:
    """Return the cluster's settings and each partition's, as far as the site shows them."""
    return _ask("scontrol", "show", "config").stdout + _ask("scontrol", "--oneliner", "show", "partition").stdout


def mpi_plugins() -> list[str]:
    done = _ask("srun", "--mpi=list")
    return re.findall(r"\w+", done.stdout + done.stderr)
