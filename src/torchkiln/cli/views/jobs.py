"""Submitting a planned job while telling the user about it, and showing jobs and their logs."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torchkiln.cli.terminal import show, show_json, show_table
from torchkiln.cluster import jobs, status, submission
from torchkiln.cluster.arrays import format_indices
from torchkiln.cluster.cost import cost_of
from torchkiln.cluster.logs import LogReader, follow
from torchkiln.cluster.script import JobPlan, job_script
from torchkiln.cluster.slurm import Tasks
from torchkiln.project.model import Project

_REMEDIES = {
    "TIMEOUT": "ask for more with --time, or let it go on with --requeue",
    "OUT_OF_MEMORY": "ask for more with --mem",
    "PREEMPTED": "--requeue lets it go on",
}


def submit_job(project: Project, plan: JobPlan, *, script_only: bool, wait: bool, json: bool, dry_run: bool) -> int:
    cost = cost_of(plan.allocation)
    facts: dict[str, object] = {"cost": cost and {"amount": cost.amount, "unit": cost.unit}}
    plan = submission.prepare(project, plan, dry_run=dry_run)
    if script_only or dry_run:
        script = job_script(plan.spec, plan.batch)
        if json:
            show_json(facts | {"text": script})
        else:
            sys.stdout.buffer.write(script.encode())
        return 0
    job, code = submission.submit(project, plan), 0
    facts |= _job_facts(project, job)
    project.reporter.note(f"submitted job {job.id}; its log is {facts['log']}")
    if wait:
        write = partial(print, end="", file=sys.stderr if json else None, flush=True)
        tasks = _follow(project, job, LogReader(project, job.logs(project), write))
        code = status.overall(tasks).exit_code
        facts |= _status_facts(tasks) | {"exit_code": code}
    if json:
        show_json(facts)
    elif not wait:
        show(job.id)
    return code


def show_logs(project: Project, wanted: str, *, following: bool) -> None:
    number, _, line = wanted.partition("_")
    job = jobs.find_job(project, number)[0]
    logs: dict[int | None, Path]
    if not job.array and (log := job.log_of_line(project, line)):
        logs = {None: log}
    else:
        task = jobs.find_job(project, wanted)[1]
        logs = {index: log for index, log in job.logs(project).items() if task in (index, None)}
    reader = LogReader(project, logs, partial(print, end="", flush=True))
    if following:
        _follow(project, job, reader)
    elif any(log.exists() for log in logs.values()):
        reader.read(logs)
    else:
        project.reporter.note(f"job {job.id} has no log yet; `torchkiln logs {job.id} --follow` waits for it")


def _follow(project: Project, job: jobs.Job, reader: LogReader) -> Tasks:
    try:
        tasks = follow(job, reader)
    except KeyboardInterrupt:
        project.reporter.note(f"job {job.id} goes on; `torchkiln jobs --cancel {job.id}` ends it")
        raise
    end = status.overall(tasks)
    project.reporter.note("; ".join(filter(None, (f"job {job.id}: {end.state}", end.reason, _REMEDIES.get(end.state)))))
    return tasks


def show_jobs(project: Project, ours: Sequence[jobs.Job], *, json: bool) -> None:
    found = zip(ours, status.statuses(project, ours), strict=True)
    listed = [_job_facts(project, job) | _status_facts(tasks) for job, tasks in found]
    if json:
        show_json({"jobs": listed})
    elif listed:
        for job, record in zip(listed, ours, strict=True):
            if job["state"] == "FAILED" and (lines := record.failed_lines(project)):
                job["reason"] = f"command {format_indices(lines)} failed; see torchkiln logs {record.id}_{lines[0]}"
            job["reason"] = job["reason"] or (f"exit code {job['exit_code']}" if job["exit_code"] else "")
        rows = [[job[key] for key in ("id", "name", "state", "reason", "log")] for job in listed]
        show_table(("job", "name", "state", "reason", "log"), rows)
    else:
        show("no job has been submitted from here")


def _status_facts(tasks: Tasks) -> dict[str, Any]:
    now = status.overall(tasks)
    code = now.exit_code if now.over and now.state != "UNKNOWN" else None
    of_an_array = (
        {} if None in tasks else {"tasks": status.task_counts(tasks), "failed_tasks": status.failed_tasks(tasks)}
    )
    return {"state": now.state, "reason": now.reason, "exit_code": code, **of_an_array}


def _job_facts(project: Project, job: jobs.Job) -> dict[str, Any]:
    """Return the record with its paths as they would be typed here."""
    stored = {"log": job.log, "script": job.script, "snapshot": job.snapshot}
    paths = {key: project.label(project.root / path) for key, path in stored.items() if path}
    images = [project.label(project.root / image) for image in job.images]
    return (
        job.model_dump(mode="json", exclude={"spec", "batch", "controller", "superseded", "user"})
        | paths
        | {"images": images}
    )
