"""Gathering what is known of a job, on the login node, for the judgement that its script also gives."""

import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln.cluster.endings import errors_of, state_folder
from torchkiln.cluster.jobs import Job, find_job
from torchkiln.cluster.slurm import Status, Tasks
from torchkiln.cluster.status import overall, statuses
from torchkiln.project.model import Project
from torchkiln.watch import verdict
from torchkiln.watch.findings.case import Case, read_case

_MARKS = {"stalled": "stalled", "gpu-unused": "idle", "gpu-idle": "idle"}


@dataclass(frozen=True)
class Explanation:
    id: str
    status: Status
    cases: dict[int, Case]
    noun: str = ""
    """Several cases are an array's tasks or a sweep's commands. A single run has no noun."""

    @property
    def verdict(self) -> verdict.Verdict:
        return verdict.judge_by_cause(self.cases, self.noun) if self.noun else verdict.judge(self.cases[0])

    @property
    def stacks(self) -> list[str]:
        return verdict.labelled_stacks(self.cases, self.noun) if self.noun else verdict.stacks_of(self.cases[0])


@dataclass(frozen=True)
class Progress:
    """How far a job has come. What an earlier release did not record is None."""

    elapsed: int | None
    """The last run has lasted so many seconds. In an array it is the longest."""
    requeues: int | None
    output_age: int | None
    mark: str
    """This is "stalled" or "idle" for a running job that is."""


def explain(project: Project, wanted: str) -> Explanation:
    """Explain a job, one task of an array, or one command of a sweep."""
    number, _, part = wanted.partition("_")
    job = find_job(project, number)[0]
    if not job.array and (log := job.log_of_line(project, part)):
        whole = explain_job(project, job, statuses(project, [job])[0])
        waiting = Case("UNKNOWN" if whole.status.over else "PENDING", None, [])
        case = whole.cases.get(int(log.stem), waiting) if whole.noun else waiting
        return Explanation(f"{job.id}_{part}", Status(case.state, code=case.code), {0: case})
    task = find_job(project, wanted)[1]
    [tasks] = statuses(project, [job])
    if task is None:
        return explain_job(project, job, tasks)
    return Explanation(f"{job.id}_{task}", tasks[task], {0: _case(job.logs(project)[task], tasks[task])})


def explain_job(project: Project, job: Job, tasks: Tasks) -> Explanation:
    logs, status = job.logs(project), overall(tasks)
    if None not in logs:
        return Explanation(job.id, status, {n: _case(logs[n], tasks[n]) for n in tasks if n is not None}, "task")
    log = logs[None]
    if commands := verdict.sweep_cases(status.state, state_folder(log) / "watch", log.with_suffix("")):
        return Explanation(job.id, status, commands, "command")
    return Explanation(job.id, status, {0: _case(log, status)})


def progress(project: Project, job: Job, tasks: Tasks) -> Progress:
    now, logs = time.time(), job.logs(project)
    elapsed, requeues, printed = [], [], []
    for task, log in logs.items():
        with suppress(OSError, ValueError):
            printed.append(log.stat().st_mtime)
            run = state_folder(log) / "run"
            requeues.append(int(run.read_text()))
            elapsed.append(
                max(0, round((now if tasks[task].state == "RUNNING" else printed[-1]) - run.stat().st_mtime))
            )
    marks = set()
    if running := {task: status for task, status in tasks.items() if status.state == "RUNNING"}:
        cases = [case for case in explain_job(project, job, running).cases.values() if case.running]
        marks = {_MARKS.get(finding.id, "") for case in cases for finding in verdict.faults(case)}
        with suppress(OSError):  # the commands of a sweep print into logs of their own
            printed += [log.stat().st_mtime for log in (project.root / job.log).with_suffix("").glob("*.log")]
    age = max(0, round(now - max(printed))) if printed else None
    return Progress(max(elapsed, default=None), max(requeues, default=None), age, max(marks, default=""))


def _case(log: Path, status: Status) -> Case:
    if status.state == "PENDING":
        return Case(status.state, None, [])
    return read_case(status.state, status.code, state_folder(log) / "watch", errors_of(log))
