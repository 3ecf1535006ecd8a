"""The jobs that were submitted from this project, and what became of them."""

import glob
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from pydantic import AwareDatetime

from torchkiln.cluster import slurm
from torchkiln.cluster.arrays import format_indices, parse_indices
from torchkiln.cluster.endings import RECORDS, ending, recorded_ending, state_folder
from torchkiln.cluster.script import Batch, JobPlan, job_script, store_library
from torchkiln.cluster.slurm import Status, Tasks
from torchkiln.project.model import Project
from torchkiln.runtime.library import new_env_file, with_env_file
from torchkiln.runtime.run_spec import RunSpec
from torchkiln.system.errors import InputError, ToolFailed, Unavailable
from torchkiln.system.files import LOG_FILES, ignore_in_git, remove_tree, write_atomic
from torchkiln.system.records import Record, read_record


class Job(Record):
    id: str
    name: str
    site: str
    submitted: AwareDatetime
    images: tuple[str, ...]
    log: str
    """In an array's, a star stands for the task's index."""
    script: str
    cluster: str = ""
    """Slurm's --clusters sent the job here. The local cluster has no name."""
    array: str = ""
    commit: str | None = None
    clean: bool | None = None
    """This says whether the files that git tracks were as the commit has them."""
    snapshot: str | None = None
    spec: RunSpec | None = None
    batch: Batch | None = None
    """With `spec`, this gives the job's script again. A record from before 0.3 has neither."""

    def to_json(self) -> str:
        # pydantic's own writer refuses the bytes that a path or an argument may hold.
        return json.dumps(self.model_dump(), indent=2, default=datetime.isoformat) + "\n"

    def logs(self, project: Project) -> dict[int | None, Path]:
        """Return each task's log. A job that is no array has the one task None."""
        if not self.array:
            return {None: project.root / self.log}
        stem = self.log.removesuffix("*.log")
        return {index: project.root / f"{stem}{index}.log" for index in parse_indices(self.array)}


def prepare(plan: JobPlan, *, dry_run: bool = False) -> JobPlan:
    """Write the files that the job's script reads, and return the plan with no value of --env left in it."""
    logs = Path(plan.batch.logs)
    if not dry_run:  # Slurm opens the log before the script starts, and fails in silence if it cannot
        ignore_in_git(logs, LOG_FILES)
        if plan.snapshot:
            plan.snapshot.write()
    return replace(plan, spec=with_env_file(plan.spec, new_env_file(logs / RECORDS / "env"), write=not dry_run))


def submit(project: Project, plan: JobPlan) -> Job:
    """Submit a prepared job, and record it."""
    batch, logs, array = plan.batch, project.settings.logs_dir, plan.allocation.resources.array
    script = job_script(plan.spec, batch, store_library(logs))
    earlier = {path: path.stat().st_mtime_ns for path in logs.glob(f"{glob.escape(batch.name)}-*.log")}
    with project.cache.scratch() as work:
        write_atomic(work / "job.sh", script)
        number, cluster = slurm.submit(work / "job.sh")
    label = replace(project, subfolder=Path()).label  # a record is read from any folder of the project
    stem = label(logs / f"{batch.name}-{number}")
    job = Job(
        id=number,
        cluster=cluster,
        name=batch.name,
        site=plan.allocation.site.name,
        submitted=datetime.now(timezone.utc),
        images=tuple(label(Path(image.path)) for image in batch.images),
        log=f"{stem}{'_*' if array else ''}.log",
        script=f"{stem}.sh",
        array=array,
        commit=batch.commit,
        clean=batch.clean,
        snapshot=label(plan.snapshot.code) if plan.snapshot else None,
        spec=plan.spec,
        batch=batch,
    )
    # Ids repeat on another cluster, and an earlier job's log must be neither lost nor shown as this one's.
    for log in job.logs(project).values():
        if log in earlier and log.stat().st_mtime_ns == earlier[log]:
            log.rename(f"{log}.{earlier[log] // 10**9}")
            remove_tree(state_folder(log))
    write_atomic(project.root / job.script, script)
    write_atomic(logs / RECORDS / f"{number}{cluster and '.' + cluster}.json", job.to_json())
    return job


def all_jobs(project: Project) -> list[Job]:
    jobs = []
    for path in (project.settings.logs_dir / RECORDS).glob("*.json"):
        try:
            jobs.append(read_record(Job, path, project.label(path), "delete it"))
        except InputError as error:
            project.reporter.warn(f"skipped: {error.message}")
    return sorted(jobs, key=lambda job: job.submitted)


def find_job(project: Project, wanted: str) -> tuple[Job, int | None]:
    """Return the job that an id names, or with no id the newest, and the task if the id is written as 4711_3."""
    number, _, task = wanted.partition("_")
    for job in reversed(all_jobs(project)):
        if number in (job.id, ""):
            if task and task not in map(str, job.logs(project) if job.array else ()):
                raise InputError(f"job {job.id} has no task {task}", f"its tasks are {job.array or 'not numbered'}")
            return job, int(task) if task.isdecimal() else None
    if not wanted:
        raise InputError("no job has been submitted from here", "`torchkiln submit` starts one")
    raise InputError(f"job {wanted} was not submitted from here", "`torchkiln jobs` lists those that were")


def cancel(project: Project, job: Job, task: int | None, *, dry_run: bool) -> bool:
    """Cancel a job or one of its tasks. Return False if it was over already."""
    statuses = task_statuses(project, job, slurm.queued(job.cluster))
    active = {index: now for index, now in statuses.items() if task in (index, None) and not now.over}
    if not dry_run and (active or any(now.state == "UNKNOWN" for now in statuses.values())):
        slurm.cancel(job.id if task is None else f"{job.id}_{task}", job.cluster)
        # One that is waiting has no script to record this, and Slurm keeps no trace of an array's.
        logs = job.logs(project)
        for index in (index for index, now in active.items() if now.state == "PENDING"):
            ending(logs[index], Status("CANCELLED"))
    return bool(active)


def task_statuses(project: Project, job: Job, queue: Mapping[str, Tasks]) -> Tasks:
    logs, known = job.logs(project), _as_submitted(job, queue.get(job.id, {}))
    active = {task: now for task, now in known.items() if not now.over}
    ended = {task: log for task, log in logs.items() if task not in active}
    if any(task in known or not _has_ended(log) for task, log in ended.items()):
        known |= _as_submitted(job, slurm.outcome(job.id, job.cluster, len(logs)))
    # The job may have been requeued between the two questions.
    active |= {task: now for task, now in known.items() if task in ended and not now.over}
    return {task: active.get(task) or ending(log, known.get(task)) for task, log in logs.items()}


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


def unfinished_jobs(project: Project) -> dict[str, str]:
    """Return the script of each of the user's jobs that may still run, whoever wrote it."""
    ours = all_jobs(project)
    scripts: dict[str, str] = defaultdict(str)
    for cluster in {"", *(job.cluster for job in ours)}:
        there = [job for job in ours if job.cluster == cluster]
        try:
            active = [job for job, tasks in slurm.queued(cluster).items() if not overall(tasks).over]
            waiting = {job: slurm.script_of(job, cluster) for job in active}
        except (ToolFailed, Unavailable):
            # With no Slurm to ask, any job of ours that is not known to have ended may be waiting.
            endings = {job.id: map(ending, job.logs(project).values()) for job in there}
            waiting = {job: "" for job, ends in endings.items() if any(end.state == "UNKNOWN" for end in ends)}
        images = {job.id: " ".join(job.images) for job in there}
        for number, script in waiting.items():
            scripts[number] += images.get(number, "") + script
    return scripts


def _as_submitted(job: Job, tasks: Tasks) -> Tasks:
    """Return the tasks as the record knows them. An array that was asked for through --sbatch counts as one job."""
    return dict(tasks) if job.array or not tasks else {None: overall(tasks)}


def _has_ended(log: Path) -> bool:
    recorded = recorded_ending(log)
    return bool(recorded and recorded.over and recorded.state != "UNKNOWN")
