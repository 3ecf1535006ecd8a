"""The commands `submit` and `jobs`."""

from torchkiln.cli.command import Trait, command, passthrough_args
from torchkiln.errors import InputError
from torchkiln.project import Project
from torchkiln.request import JobRequest


@command(traits=Trait.STARTS_A_CONTAINER)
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
    """
    from torchkiln.cli.views.jobs import submit_job
    from torchkiln.workflows.jobs import plan_submission

    plan = plan_submission(project, request, passthrough_args())
    return submit_job(project, plan, script_only=script_only, wait=wait, json=json, dry_run=dry_run)


@command(cancel="Cancel this job of ours.")
def jobs(project: Project, cancel: str = "", json: bool = False, dry_run: bool = False) -> None:
    """List the jobs submitted from this project, with their state, reason and log.

    torchkiln jobs
    torchkiln jobs --cancel 4711
    """
    from torchkiln.cli.views.jobs import show_jobs
    from torchkiln.cluster import slurm
    from torchkiln.cluster.jobs import all_jobs

    ours = all_jobs(project)
    if cancel:
        if not (ours := [job for job in ours if job.id == cancel]):
            raise InputError(f"job {cancel} was not submitted from here", "`torchkiln jobs` lists those that were")
        if not dry_run:
            slurm.cancel(cancel, ours[-1].cluster)
        project.reporter.note(f"{'would cancel' if dry_run else 'cancelled'} job {cancel}")
    show_jobs(project, ours, json=json)
