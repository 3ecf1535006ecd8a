"""The commands `submit`, `jobs`, `logs` and `explain`."""

from collections.abc import Sequence

from torchkiln.cli.command import Trait, command, passthrough_args
from torchkiln.project.model import Project
from torchkiln.project.request import JobRequest, checked
from torchkiln.system.errors import UsageError


@command(traits=Trait.STARTS_A_CONTAINER | Trait.READS_DATA)
def submit(
    project: Project,
    request: JobRequest,
    script_only: bool = False,
    wait: bool = False,
    json: bool = False,
    dry_run: bool = False,
) -> int:
    """Run a command in an image as a Slurm job.

    torchkiln submit --gpus 1 --time 2h -- python train.py
    torchkiln submit --image cu121 --gpus 4 --each sweep.txt
    torchkiln submit --time 24h --requeue 3 -- python train.py
    """
    from torchkiln.cli.views.jobs import submit_job
    from torchkiln.workflows.jobs import plan_submission

    plan = plan_submission(project, request, passthrough_args(), dry_run=dry_run)
    return submit_job(project, plan, script_only=script_only, wait=wait, json=json, dry_run=dry_run)


@command(cancel="Cancel this job of ours, or one task of an array, as in 4711_3.")
def jobs(project: Project, cancel: str = "", json: bool = False, dry_run: bool = False) -> None:
    """List the jobs submitted from this project, with their state, command and log.

    torchkiln jobs
    torchkiln jobs --cancel 4711
    """
    from torchkiln.cli.views.jobs import show_jobs
    from torchkiln.cluster import jobs as records
    from torchkiln.cluster import status

    if not cancel:
        show_jobs(project, records.all_jobs(project), json=json)
        return
    job, task = records.find_job(project, cancel)
    if status.cancel(project, job, task, dry_run=dry_run):
        project.reporter.note(f"{'would cancel' if dry_run else 'cancelled'} job {cancel}")
    else:
        project.reporter.note(f"job {cancel} is over already")
    show_jobs(project, [job], json=json)


@command(
    "id",
    id="A job's id, or 4711_3 for one task of an array or one line of a sweep. The default is the newest job.",
    follow="Go on showing it until the job is over.",
    tail="Show only this many lines from the end.",
)
def logs(project: Project, id: Sequence[str] = (), follow: bool = False, tail: str = "") -> None:
    """Show a job's log.

    torchkiln logs --follow
    torchkiln logs 4711 --tail 20
    """
    from torchkiln.cli.views.jobs import show_logs

    if len(id) > 1:
        raise UsageError("logs shows one job at a time", f"as in: torchkiln logs {id[0]}")
    lines = checked("--tail", tail, "[0-9]{0,9}", "give a number of lines")
    show_logs(project, "".join(id), following=follow, tail=int(lines) if lines else None)


@command(
    "id",
    id="A job's id, or 4711_3 for one task of an array or one line of a sweep. The default is the newest job.",
    stacks="Print the Python stack of every rank. A running job goes on.",
    html="Also draw the job's time line into this file.",
)
def explain(project: Project, id: Sequence[str] = (), stacks: bool = False, html: str = "", json: bool = False) -> None:
    """Say why a job is slow, stuck or dead, and what to change.

    torchkiln explain
    torchkiln explain 4711 --stacks
    torchkiln explain 4711 --html job.html
    """
    from torchkiln.cli.views.explanation import show_explanation

    if len(id) > 1:
        raise UsageError("explain takes one job at a time", f"as in: torchkiln explain {id[0]}")
    show_explanation(project, "".join(id), stacks=stacks, html=html, json=json)
