"""The commands `submit`, `jobs` and `shell`."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchkiln.cli.command import command, passthrough_args
from torchkiln.errors import InputError, Unavailable, UsageError

if TYPE_CHECKING:
    from torchkiln.cluster.job_plan import JobPlan
    from torchkiln.project import Project

JOB_HELP = {
    "gpus": "GPUs on each node. The default is 1, or 0 for a CPU image.",
    "nodes": "How many nodes.",
    "time": "The time limit: 2:00:00, 1-12:00:00, 90m or 2h.",
    "mem": "Memory on each node, as in 32G.",
    "cpus": "Cores on each node.",
    "account": "The Slurm account to charge.",
    "partition": "The partition; the site's profile has a default.",
    "sbatch": "Any other option of Slurm's, as in --sbatch=--qos=high; may be repeated.",
    "no_check": "Skip the checks against the site's profile, and the doctor.",
    "script_only": "Print the batch script instead of submitting it.",
    "wait": "Follow the log, and exit with the job's code.",
}
_MOST_COMMANDS = 10_000


@command(
    each="A file with one shell command on each line; they run one per GPU at a time.",
    distributed="Start the command under torchrun, once for each GPU of each node.",
    after="Start when this job has ended, however it ends; may be repeated.",
    job_name="The name of the job and its log. The default is the image's.",
    **JOB_HELP,
)
def submit(
    project: Project,
    image: str = "",
    site: str = "",
    gpus: str = "",
    gpu_type: str = "",
    nodes: str = "",
    time: str = "",
    mem: str = "",
    cpus: str = "",
    account: str = "",
    partition: str = "",
    after: Sequence[str] = (),
    sbatch: Sequence[str] = (),
    job_name: str = "",
    each: str = "",
    distributed: bool = False,
    monitor: bool = False,
    no_check: bool = False,
    script_only: bool = False,
    wait: bool = False,
    json: bool = False,
    dry_run: bool = False,
) -> int:
    """Run a command in an image as a Slurm job: submit --image X -- CMD..."""
    from torchkiln.cli.commands.run import named_image
    from torchkiln.cli.resources import checked, parse_resources
    from torchkiln.cluster.job_plan import plan_job
    from torchkiln.cluster.script import Work
    from torchkiln.sites import find_site

    words = passthrough_args()
    if bool(words) == bool(each) or (each and distributed):
        hint = "as in: submit --image cu121 -- python train.py, or: submit --image cu121 --each commands.txt"
        raise UsageError("give either a command after two dashes, or --each FILE by itself", hint)
    resources = parse_resources(
        gpus=gpus,
        gpu_type=gpu_type,
        nodes=nodes,
        time=time,
        mem=mem,
        cpus=cpus,
        account=account,
        partition=partition,
        after=after,
        sbatch=sbatch,
    )
    checked("--job-name", job_name, r"(\w[\w.+-]*)?", "use letters, digits, dots, dashes and underscores")
    kind = "each" if each else "distributed" if distributed else "command"
    work = Work(kind, tuple(words or _commands(project, each)), monitor)
    images = [named_image(project, image)]
    plan = plan_job(project, find_site(project, site), images, resources, work, job_name, check=not no_check)
    return submit_job(project, plan, script_only=script_only, wait=wait, json=json, dry_run=dry_run)


def submit_job(project: Project, plan: JobPlan, *, script_only: bool, wait: bool, json: bool, dry_run: bool) -> int:
    from torchkiln.cli.terminal import show, show_json
    from torchkiln.cluster import jobs
    from torchkiln.cluster.cost import cost_of

    if cost := cost_of(plan.allocation):
        project.reporter.note(f"cost: up to {cost}")
    facts: dict[str, object] = {"cost": cost and {"amount": cost.amount, "unit": cost.unit}}
    if not dry_run:  # Slurm opens the log before the script starts, and fails in silence if it cannot
        project.settings.logs_dir.mkdir(parents=True, exist_ok=True)
    if script_only or dry_run:
        if json:
            show_json(facts | {"text": plan.script})
        else:
            sys.stdout.buffer.write(plan.script.encode())
        return 0
    job = jobs.submit(project, plan.name, plan.allocation.site.name, plan.images, plan.script)
    project.reporter.note(f"submitted job {job.id}; its log is {job.log}")
    facts |= job.model_dump(mode="json")
    code = 0
    if wait:
        try:
            end = jobs.follow(
                project, job, lambda text: print(text, end="", file=sys.stderr if json else None, flush=True)
            )
        except KeyboardInterrupt:
            project.reporter.note(f"job {job.id} goes on; `torchkiln jobs --cancel {job.id}` ends it")
            raise
        project.reporter.note(f"job {job.id}: {end.state}" + "; ask for more with --time" * (end.state == "TIMEOUT"))
        code = end.exit_code
        facts |= {"state": end.state, "exit_code": code}
    if json:
        show_json(facts)
    elif not wait:
        show(job.id)
    return code


def _commands(project: Project, name: str) -> list[str]:
    from torchkiln.text import Origin, read_text

    numbered = enumerate(map(str.strip, read_text(project.root / name, name, verbatim=True).split("\n")), 1)
    commands = {number: line for number, line in numbered if line and not line.startswith("#")}
    if not 0 < len(commands) <= _MOST_COMMANDS:
        raise InputError(f"{name} has {len(commands)} commands", f"give from 1 to {_MOST_COMMANDS}, one on each line")
    for number, line in commands.items():
        if line.endswith(" \\"):
            raise InputError(f"a command goes on to the next line ({Origin(name, number)})", "write it on one line")
    return list(commands.values())


@command(cancel="Cancel this job of ours.")
def jobs(project: Project, cancel: str = "", json: bool = False, dry_run: bool = False) -> None:
    """List the jobs submitted from this folder, with their state, reason and log."""
    from torchkiln.cli.terminal import show, show_json, show_table
    from torchkiln.cluster import slurm
    from torchkiln.cluster.jobs import all_jobs, status

    ours = all_jobs(project)
    if cancel:
        if not (ours := [job for job in ours if job.id == cancel]):
            raise InputError(f"job {cancel} was not submitted from here", "`torchkiln jobs` lists those that were")
        if not dry_run:
            slurm.cancel(cancel)
        project.reporter.note(f"{'would cancel' if dry_run else 'cancelled'} job {cancel}")
    queue = slurm.queued() if ours else {}
    rows: list[dict[str, Any]] = []
    for job in ours:
        now = status(project, job, queue)
        code = now.exit_code if now.over and now.state != "UNKNOWN" else None
        rows.append(job.model_dump(mode="json") | {"state": now.state, "reason": now.reason, "exit_code": code})
    if json:
        show_json({"jobs": rows})
    elif rows:
        why = [row["reason"] or f"exit code {row['exit_code']}" * bool(row["exit_code"]) for row in rows]
        cells = [(row["id"], row["name"], row["state"], text, row["log"]) for row, text in zip(rows, why, strict=True)]
        show_table(("job", "name", "state", "reason", "log"), cells)
    else:
        show("no job has been submitted from here")


@command(**JOB_HELP)
def shell(
    project: Project,
    image: str = "",
    site: str = "",
    gpus: str = "",
    gpu_type: str = "",
    time: str = "",
    mem: str = "",
    cpus: str = "",
    account: str = "",
    partition: str = "",
    sbatch: Sequence[str] = (),
    no_check: bool = False,
    dry_run: bool = False,
) -> int:
    """Ask Slurm for a GPU and open a shell in the image there. Words after -- are run instead."""
    from torchkiln import process
    from torchkiln.cli.commands.run import named_image
    from torchkiln.cli.resources import parse_resources
    from torchkiln.cluster import slurm
    from torchkiln.cluster.allocation import Allocation, as_arguments
    from torchkiln.cluster.cost import cost_of
    from torchkiln.cluster.job_plan import container_for, plan_allocation
    from torchkiln.cluster.script import shell_script
    from torchkiln.image.store import resolve_store_path
    from torchkiln.sites import find_site

    resources = parse_resources(
        gpus=gpus, gpu_type=gpu_type, time=time, mem=mem, cpus=cpus, account=account, partition=partition, sbatch=sbatch
    )
    images, profile = [named_image(project, image)], find_site(project, site)
    srun: list[str] = []
    if "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" in os.environ:
        project.reporter.note(f"this is job {os.environ['SLURM_JOB_ID']} already, so the shell opens here")
        job = Allocation(profile, resources)
    elif not (slurm.available() or site or dry_run):
        project.reporter.note("there is no Slurm here, so the shell opens on this machine")
        job = Allocation(profile, resources)
    else:
        job = plan_allocation(project, profile, images, resources, check=not no_check, interactive=True)
        if cost := cost_of(job):
            project.reporter.note(f"cost: up to {cost}")
        if profile.interactive_command:
            ask = shlex.join([*profile.interactive_command.split(), "-p", job.resources.partition])
            message = f"{profile.title} gives interactive jobs only through {profile.interactive_command}"
            raise Unavailable(message, f"run `{ask}`, and on the node: torchkiln shell --image {shlex.quote(image)}")
        # The comment tells `clean` which build is in use.
        options = [("--job-name", "shell"), ("--comment", resolve_store_path(project, images[0]).name), *job.options]
        srun = ["srun", *as_arguments(options), *["--pty"] * sys.stdin.isatty()]
    # The host's .bashrc would put its own conda and modules before the image's.
    words = passthrough_args() or (["bash", "--norc"] if images[0].manifest and not images[0].manifest.base else ["sh"])
    script = shell_script(container_for(project, job, images), words)
    argv = [*srun, "bash", *["-l"] * bool(profile.modules), "-c", script]
    if dry_run:
        print(shlex.join(argv))
        return 0
    return process.run_attached(argv)
