"""The records of the jobs that were submitted from this project."""

from pathlib import Path

from pydantic import AwareDatetime

from torchkiln.cluster.arrays import parse_indices
from torchkiln.cluster.endings import RECORDS
from torchkiln.cluster.notes import read_note
from torchkiln.cluster.script import Batch
from torchkiln.project.model import Project
from torchkiln.runtime.run_spec import RunSpec
from torchkiln.system.errors import InputError
from torchkiln.system.records import VerbatimRecord, read_record


class Job(VerbatimRecord):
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
    controller: str = ""
    """This tells the job's Slurm from another one that shares the disk, and gives out the same ids."""
    superseded: bool = False
    """A later job has been given the same id."""
    user: int | None = None
    array: str = ""
    commit: str | None = None
    clean: bool | None = None
    """This says whether the files that git tracks were as the commit has them."""
    snapshot: str | None = None
    spec: RunSpec | None = None
    batch: Batch | None = None
    """With `spec`, this gives the job's script again. An older record has neither."""
    sbatch: tuple[str, ...] | None = None
    """A program in an image submitted the job, with these arguments."""

    def is_known_to(self, controller: str) -> bool:
        """Return whether the job's id means this job to the Slurm that has this controller."""
        return not self.superseded and (self.controller == controller or not (self.controller and controller))

    def log_of_line(self, project: Project, line: str) -> Path | None:
        """Return the log of one line of a sweep that runs in a single job, or None if there is no such line."""
        log = project.root / self.log.removesuffix(".log") / f"{line}.log"
        count = len(self.spec.command) if self.spec and self.batch and self.batch.work.kind == "each" else 0
        return log if line.isdecimal() and (0 < int(line) <= count or log.exists()) else None

    def failed_lines(self, project: Project) -> list[int]:
        """Return the lines of a sweep that ended with an error, counted from 1."""
        exits = (project.root / self.log.removesuffix(".log")).glob("[0-9]*.exit")
        return sorted(int(path.stem) for path in exits if path.stem.isdecimal() and path.read_bytes().strip() != b"0")

    def logs(self, project: Project) -> dict[int | None, Path]:
        """Return each task's log. A job that is no array has the one task None."""
        if not self.array:
            return {None: project.root / self.log}
        stem = self.log.removesuffix("*.log")
        return {index: project.root / f"{stem}{index}.log" for index in parse_indices(self.array)}


def all_jobs(project: Project) -> list[Job]:
    jobs = []
    for path in (project.settings.logs_dir / RECORDS).glob("[!.]*.*"):
        try:
            if path.suffix == ".json":
                jobs.append(read_record(Job, path, project.label(path), "delete it"))
            elif path.suffix == ".note":
                jobs.append(Job.model_validate(read_note(project, path)))
        except InputError as error:
            project.reporter.warn(f"skipped: {error.message}")
    return sorted(jobs, key=lambda job: (job.submitted.replace(microsecond=0), len(job.id), job.id))


def find_job(project: Project, wanted: str) -> tuple[Job, int | None]:
    """Return the job that an id names, or with no id the newest, and the task if the id is written as 4711_3."""
    number, _, task = wanted.partition("_")
    for job in reversed(all_jobs(project)):
        if number in (job.id, ""):
            if task and task not in map(str, job.logs(project) if job.array else ()):
                hint = (
                    f"its tasks are {job.array}" if job.array else "only an array has tasks, and only a sweep has lines"
                )
                raise InputError(f"job {job.id} has no task {task}", hint)
            return job, int(task) if task.isdecimal() else None
    if not wanted:
        raise InputError("no job has been submitted from here", "`torchkiln submit` starts one")
    raise InputError(f"job {wanted} was not submitted from here", "`torchkiln jobs` lists those that were")
