"""The jobs that were submitted from this project, and what became of them."""

import codecs
import glob
import re
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from pydantic import AwareDatetime

from torchkiln.cluster import slurm
from torchkiln.cluster.script import JobPlan
from torchkiln.cluster.slurm import Status
from torchkiln.errors import InputError, ToolFailed, Unavailable
from torchkiln.files import write_atomic
from torchkiln.project import Project
from torchkiln.records import Record, read_record

# A controller serves the whole cluster, so it is asked less and less often.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.3, 15.0
_MOST_FAILED_QUERIES = 20


class Job(Record):
    id: str
    name: str
    site: str
    submitted: AwareDatetime
    images: tuple[str, ...]
    log: str
    script: str
    cluster: str = ""
    """Slurm's --clusters sent the job here. The local cluster has no name."""


def submit(project: Project, plan: JobPlan) -> Job:
    script, logs = plan.script, project.settings.logs_dir
    earlier = {path: path.stat().st_mtime_ns for path in logs.glob(f"{glob.escape(plan.name)}-*.log")}
    with project.cache.scratch() as work:
        write_atomic(work / "job.sh", script)
        number, cluster = slurm.submit(work / "job.sh")
    stem = logs / f"{plan.name}-{number}"
    # Ids repeat on another cluster, and an earlier job's log must be neither lost nor shown as this one's.
    if (log := Path(f"{stem}.log")) in earlier and log.stat().st_mtime_ns == earlier[log]:
        log.rename(f"{log}.{earlier[log] // 10**9}")
    label = replace(project, subfolder=Path()).label  # a record is read from any folder of the project
    job = Job(
        id=number,
        cluster=cluster,
        name=plan.name,
        site=plan.allocation.site.name,
        submitted=datetime.now(timezone.utc),
        images=tuple(map(label, plan.images)),
        log=f"{label(stem)}.log",
        script=f"{label(stem)}.sh",
    )
    write_atomic(project.root / job.script, script)
    write_atomic(_records(project) / f"{number}{cluster and '.' + cluster}.json", job.to_json())
    return job


def all_jobs(project: Project) -> list[Job]:
    jobs = []
    for path in _records(project).glob("*.json"):
        try:
            jobs.append(read_record(Job, path, project.label(path), "delete it"))
        except InputError as error:
            project.reporter.warn(f"skipped: {error.message}")
    return sorted(jobs, key=lambda job: job.submitted)


def status(project: Project, job: Job, queue: dict[str, Status]) -> Status:
    known = queue.get(job.id)
    if known and not known.over:
        return known
    return slurm.outcome(job.id, job.cluster) or known or _from_the_log(project.root / job.log)


def unfinished_jobs(project: Project) -> dict[str, str]:
    """Return the script of each of the user's jobs that may still run, whoever wrote it."""
    ours = all_jobs(project)
    scripts: dict[str, str] = defaultdict(str)
    for cluster in {"", *(job.cluster for job in ours)}:
        there = [job for job in ours if job.cluster == cluster]
        try:
            waiting = {job: slurm.script_of(job, cluster) for job, now in slurm.queued(cluster).items() if not now.over}
        except (ToolFailed, Unavailable):
            # With no Slurm to ask, any job of ours whose log does not say that it has ended may be waiting.
            waiting = {job.id: "" for job in there if _from_the_log(project.root / job.log).state == "UNKNOWN"}
        images = {job.id: " ".join(job.images) for job in there}
        for number, script in waiting.items():
            scripts[number] += images.get(number, "") + script
    return scripts


def follow(project: Project, job: Job, write: Callable[[str], object]) -> Status:
    """Pass on the log as it grows, until the job is over."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    position, pause, next_question, failures = 0, _FIRST_PAUSE, 0.0, 0
    now = Status("PENDING")
    while True:
        if time.monotonic() >= next_question:
            try:
                now, failures = status(project, job, slurm.queued(job.cluster)), 0
            except ToolFailed:  # a busy controller does not end the job
                if (failures := failures + 1) > _MOST_FAILED_QUERIES:
                    raise
            if now.state == "PENDING" and now.reason:
                project.reporter.note(f"job {job.id} waits: {now.reason}")
            pause = min(pause * 1.15, _LONGEST_PAUSE)
            next_question = time.monotonic() + pause
        with suppress(FileNotFoundError), (project.root / job.log).open("rb") as log:
            log.seek(position)
            write(decoder.decode(log.read()))
            position = log.tell()
        if now.over:
            return now
        time.sleep(_FIRST_PAUSE)


def _records(project: Project) -> Path:
    return project.settings.logs_dir / ".jobs"


def _from_the_log(path: Path) -> Status:
    """With no accounting, Slurm forgets a job within minutes. Its last words and our script's remain."""
    tail = ""
    with suppress(OSError), path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - 4096))
        tail = log.read().decode(errors="replace")
    if stopped := re.search(r"\*\*\* JOB \d+ ON .* CANCELLED AT .*", tail):
        return Status("TIMEOUT" if "TIME LIMIT" in stopped[0] else "CANCELLED")
    if ended := re.findall(r"job \d+ ended with exit code (\d+)", tail):
        return Status("FAILED" if int(ended[-1]) else "COMPLETED", code=int(ended[-1]))
    return Status("UNKNOWN", "Slurm has forgotten it")
