"""Handing a planned job to Slurm, and recording it. A job that cannot be recorded is not left in the queue."""

import glob
import os
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from torchkiln.cluster import slurm
from torchkiln.cluster.endings import RECORDS, state_folder
from torchkiln.cluster.jobs import Job
from torchkiln.cluster.script import JobPlan, job_script, store_library
from torchkiln.project.model import Project
from torchkiln.runtime.library import new_env_file, with_env_file
from torchkiln.system.errors import InputError, KilnError, ToolFailed
from torchkiln.system.files import LOG_FILES, ignore_in_git, write_atomic
from torchkiln.system.records import read_record


def prepare(project: Project, plan: JobPlan, *, dry_run: bool = False) -> JobPlan:
    """Write the files that the job's script reads, and return the plan with no value of --env left in it."""
    logs = project.settings.logs_dir
    try:
        if not dry_run:  # Slurm opens the log before the script starts, and fails in silence if it cannot
            ignore_in_git(logs, LOG_FILES)
            store_library(logs)
            if plan.snapshot:
                plan.snapshot.write()
        return replace(plan, spec=with_env_file(plan.spec, new_env_file(logs / RECORDS / "env"), write=not dry_run))
    except OSError as error:
        raise _cannot_write(project, error, "no job was submitted") from error


def submit(project: Project, plan: JobPlan) -> Job:
    """Submit a prepared job, and record it."""
    logs = project.settings.logs_dir
    script = job_script(plan.spec, plan.batch, store_library(logs))
    earlier = {path: path.stat().st_mtime_ns for path in logs.glob(f"{glob.escape(plan.batch.name)}-*.log")}
    with project.cache.scratch() as work:
        write_atomic(work / "job.sh", script)
        number, cluster = slurm.submit(work / "job.sh")
    try:
        job = _record_of(project, plan, number, cluster)
        path = logs / RECORDS / f"{number}{cluster and '.' + cluster}.json"
        _set_aside(project, job, path, earlier)
        write_atomic(project.root / job.script, script)
        write_atomic(path, job.to_json())
        if plan.save_record:
            plan.save_record(number)
    except BaseException as error:
        outcome = f"job {number} is in the queue with no record, and `scancel {number}` ends it"
        with suppress(KilnError):
            slurm.cancel(number, cluster)
            outcome = f"job {number} was cancelled again"
        if isinstance(error, OSError):
            raise _cannot_write(project, error, outcome) from error
        project.reporter.note(outcome)
        raise
    return job


def _record_of(project: Project, plan: JobPlan, number: str, cluster: str) -> Job:
    batch, array = plan.batch, plan.allocation.resources.array
    label = replace(project, subfolder=Path()).label  # a record is read from any folder of the project
    stem = label(project.settings.logs_dir / f"{batch.name}-{number}")
    return Job(
        id=number,
        cluster=cluster,
        controller=slurm.controller(cluster),
        user=os.getuid(),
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


def _set_aside(project: Project, job: Job, record: Path, earlier: dict[Path, int]) -> None:
    """Rename the files of an earlier job that had the same id, as on another cluster. The script moves a sweep's."""
    stem, stamp = job.script.removesuffix(".sh"), f"{job.submitted.timestamp():.0f}"
    logs = set(job.logs(project).values())
    with suppress(InputError):
        old = read_record(Job, record, "", "").model_copy(update={"superseded": True})
        if old.script == job.script:
            logs |= set(old.logs(project).values())
            moved = {key: getattr(old, key).replace(stem, f"{stem}.{stamp}") for key in ("log", "script")}
            old = old.model_copy(update=moved)
        write_atomic(record.with_suffix(f".{stamp}.json"), old.to_json())
    unchanged = [log for log in logs if log in earlier and log.stat().st_mtime_ns == earlier[log]]
    name = Path(stem).name
    for path in (project.root / job.script, *unchanged, *map(state_folder, unchanged)):
        with suppress(FileNotFoundError):
            path.rename(path.with_name(path.name.replace(name, f"{name}.{stamp}", 1)))


def _cannot_write(project: Project, error: OSError, outcome: str) -> ToolFailed:
    message = f"cannot write to {project.label(project.settings.logs_dir)}: {error.strerror}; {outcome}"
    return ToolFailed(message, "free some space there, or set logs_dir to another folder")
