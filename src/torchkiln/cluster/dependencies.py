"""Checking --after against the project's own records, which remember a job for longer than Slurm does."""

from dataclasses import replace

from torchkiln.cluster import slurm
from torchkiln.cluster.allocation import ResourceRequest
from torchkiln.cluster.jobs import find_job
from torchkiln.cluster.status import overall, statuses
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError


def without_finished_jobs(project: Project, resources: ResourceRequest) -> ResourceRequest:
    """Return the request without the jobs that have succeeded already, and refuse it if one has not succeeded."""
    if not slurm.available():
        return resources
    return replace(resources, after=tuple(each for each in resources.after if not _has_succeeded(project, each)))


def _has_succeeded(project: Project, wanted: str) -> bool:
    try:
        job, task = find_job(project, wanted)
    except InputError:  # it was submitted in another way, so only Slurm knows it
        return False
    [tasks] = statuses(project, [job])
    end = overall(tasks) if task is None else tasks[task]
    if end.over and end.state != "COMPLETED":
        message = f"--after waits for job {wanted} to succeed, and it has ended as {end.state}"
        raise InputError(message, f"to start all the same, give --after-any {wanted}")
    return end.over
