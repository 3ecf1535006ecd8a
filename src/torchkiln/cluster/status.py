"""What has become of the project's jobs, by Slurm's word and by what their scripts recorded."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchkiln.cluster import slurm
from torchkiln.cluster.arrays import format_indices
from torchkiln.cluster.endings import ending, recorded_ending
from torchkiln.cluster.jobs import Job, all_jobs
from torchkiln.cluster.slurm import Status, Tasks
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError, ToolFailed, Unavailable


def statuses(project: Project, jobs: Sequence[Job]) -> list[Tasks]:
    """Return the status of each job's tasks. However many jobs Slurm has forgotten, they cost it one request."""
    found: dict[int, Tasks] = {}
    for cluster in {job.cluster for job in jobs}:
        controller = slurm.controller(cluster)
        here = [job for job in jobs if job.cluster == cluster and job.is_known_to(controller)]
        queue = slurm.queued(cluster, {os.getuid(), *(job.user for job in here if job.user is not None)})
        # Accounting knows the tasks that the controller has forgotten.
        unsure = [job.id for job in here if _lacks_an_ending(project, job, _as_submitted(job, queue.get(job.id, {})))]
        accounted = slurm.accounted(unsure, cluster)
        for job in here:
            known = _as_submitted(job, queue.get(job.id, {}))
            # The listing has no exit codes. The job may also have been requeued since it was made.
            shown = slurm.outcome(job.id, cluster) if any(now.over for now in known.values()) else {}
            active = {task: now for task, now in known.items() if not now.over}
            found[id(job)] = _as_submitted(job, accounted.get(job.id, {})) | known | _as_submitted(job, shown) | active
    return [_with_endings(project, job, found.get(id(job), {})) for job in jobs]


def overall(tasks: Tasks) -> Status:
    """Sum up an array: it runs while any task does, and has succeeded only if all of them have."""
    order = {"RUNNING": 0, "FAILED": 1, "COMPLETED": 3}
    first = min(tasks.values(), key=lambda each: (each.over, order.get(each.state, 2)))
    if None in tasks:
        return first
    counts = ", ".join(f"{count} {state.lower()}" for state, count in task_counts(tasks).items())
    failed = failed_tasks(tasks)
    return replace(first, reason=counts + (f"; to repeat the failed: --array {failed}" if failed else ""))


def task_counts(tasks: Tasks) -> dict[str, int]:
    return dict(Counter(each.state for each in tasks.values()).most_common())


def failed_tasks(tasks: Tasks) -> str:
    """Return the tasks that ended without succeeding, in the form that --array takes."""
    return format_indices(task for task, end in tasks.items() if task is not None and end.over and end.exit_code)


def cancel(project: Project, job: Job, task: int | None, *, dry_run: bool) -> bool:
    """Cancel a job or one of its tasks. Return False if it was over already."""
    [tasks] = statuses(project, [job])
    active = {index: now for index, now in tasks.items() if task in (index, None) and not now.over}
    if not (active or any(now.state == "UNKNOWN" for now in tasks.values())):
        return False
    if not job.is_known_to(slurm.controller(job.cluster)):
        raise InputError(f"job {job.id} was submitted to another Slurm", "cancel it on that cluster's login node")
    if not dry_run:
        slurm.cancel(job.id if task is None else f"{job.id}_{task}", job.cluster)
        # One that is waiting has no script to record this, and Slurm keeps no trace of an array's.
        logs = job.logs(project)
        for index in (index for index, now in active.items() if now.state == "PENDING"):
            ending(logs[index], Status("CANCELLED"))
    return bool(active)


def unfinished_jobs(project: Project) -> dict[str, str]:
    """Return, for each job that may still run, a text that names all it needs. The user's own scripts count too."""
    ours = all_jobs(project)
    texts: dict[str, str] = defaultdict(str)
    for cluster in {"", *(job.cluster for job in ours)}:
        there = [job for job in ours if job.cluster == cluster]
        try:
            controller, users = slurm.controller(cluster), {job.user for job in there if job.user is not None}
            queue = slurm.queued(cluster, {os.getuid(), *users})
            active = {number: slurm.script_of(number, cluster) for number in queue if not overall(queue[number]).over}
            unasked = [job for job in there if job.controller and controller and job.controller != controller]
        except (ToolFailed, Unavailable):
            active, unasked = {}, there
        # With its own Slurm out of reach, any job that is not known to have ended may be waiting.
        waiting = [job for job in unasked if any(ending(log).state == "UNKNOWN" for log in job.logs(project).values())]
        for number, script in active.items():
            texts[number] += script
        for job in (*waiting, *(job for job in there if job.id in active and not job.superseded)):
            texts[job.id] += job.to_json()
    return texts


def _with_endings(project: Project, job: Job, known: Tasks) -> Tasks:
    active = {task: now for task, now in known.items() if not now.over}
    return {task: active.get(task) or ending(log, known.get(task)) for task, log in job.logs(project).items()}


def _as_submitted(job: Job, tasks: Tasks) -> Tasks:
    """Return the tasks as the record knows them. An array that was asked for through --sbatch counts as one job."""
    return dict(tasks) if job.array or not tasks else {None: overall(tasks)}


def _lacks_an_ending(project: Project, job: Job, known: Tasks) -> bool:
    return any(task not in known and not _has_ended(log) for task, log in job.logs(project).items())


def _has_ended(log: Path) -> bool:
    recorded = recorded_ending(log)
    return bool(recorded and recorded.over and recorded.state != "UNKNOWN")
