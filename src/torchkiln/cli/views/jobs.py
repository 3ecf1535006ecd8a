"""Submitting a planned job while telling the user about it, and showing jobs and their logs."""

import re
import shlex
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torchkiln.cli.terminal import show, show_json, show_table
from torchkiln.cluster import jobs, status, submission
from torchkiln.cluster.arrays import format_indices
from torchkiln.cluster.cost import cost_of
from torchkiln.cluster.endings import errors_of
from torchkiln.cluster.explaining import explain_job, progress
from torchkiln.cluster.logs import LogReader, follow
from torchkiln.cluster.script import JobPlan, job_script
from torchkiln.cluster.slurm import Tasks
from torchkiln.project.model import Project
from torchkiln.system.durations import format_duration
from torchkiln.watch.findings.case import last_run
from torchkiln.watch.wording import counted, duration

_REMEDIES = {
    "TIMEOUT": "ask for more with --time, or let it go on with --requeue",
    "OUT_OF_MEMORY": "ask for more with --mem",
    "PREEMPTED": "--requeue lets it go on",
}
_LONGEST_COMMAND = 60


def submit_job(project: Project, plan: JobPlan, *, script_only: bool, wait: bool, json: bool, dry_run: bool) -> int:
    cost = cost_of(plan.allocation)
    facts: dict[str, object] = {"cost": cost and {"amount": cost.amount, "unit": cost.unit}}
    plan = submission.prepare(project, plan, dry_run=dry_run)
    if script_only or dry_run:
        if plan.save_record:
            plan.save_record("")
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
        tasks = _wait(project, job, quiet=json)
        code = status.overall(tasks).exit_code
        facts |= _status_facts(tasks) | {"exit_code": code, "findings": _tell_verdict(project, job, tasks)}
    if json:
        show_json(facts)
    elif not wait:
        show(job.id)
    return code


def await_job(project: Project, plan: JobPlan, *, quiet: bool) -> None:
    """Submit a job, and show its log until it is over. A quiet one leaves the standard output to the caller."""
    job = submission.submit(project, submission.prepare(project, plan))
    project.reporter.note(f"submitted job {job.id}; its log is {project.label(project.root / job.log)}")
    _wait(project, job, quiet=quiet)


def _wait(project: Project, job: jobs.Job, *, quiet: bool) -> Tasks:
    write = partial(print, end="", file=sys.stderr if quiet else None, flush=True)
    return _follow(project, job, LogReader(project, job.logs(project), write))


def _tell_verdict(project: Project, job: jobs.Job, tasks: Tasks) -> list[dict[str, object]]:
    """Say the verdict unless the log has just ended with it, and return the findings."""
    verdict = explain_job(project, job, tasks).verdict
    is_watched = bool(job.batch and job.batch.work.watch)
    was_shown = not job.array and f"verdict on job {job.id}: " in last_run(project.root / job.log)
    if is_watched and not was_shown:
        project.reporter.note("\n".join(verdict.lines(job.id)))
    return [finding.as_json() for finding in verdict.findings]


def show_logs(project: Project, wanted: str, *, following: bool, tail: int | None = None) -> None:
    number, _, line = wanted.partition("_")
    job = jobs.find_job(project, number)[0]
    logs: dict[int | None, Path]
    if not job.array and (log := job.log_of_line(project, line)):
        logs = {None: log}
    else:
        task = jobs.find_job(project, wanted)[1]
        logs = {index: log for index, log in job.logs(project).items() if task in (index, None)}
    reader = LogReader(project, logs, partial(print, end="", flush=True))
    if tail is not None:
        reader.skip_to_the_last(tail)
    if following:
        _follow(project, job, reader)
    elif any(log.exists() for log in logs.values()):
        reader.read(logs)
    else:
        project.reporter.note(f"job {job.id} has no log yet; `torchkiln logs {job.id} --follow` waits for it")
    apart = {task: errors_of(log) for task, log in logs.items() if errors_of(log) != log}
    reader = LogReader(project, apart, partial(print, end="", flush=True))
    if tail is not None:
        reader.skip_to_the_last(tail)
    reader.read(apart)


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
    listed = [
        _job_facts(project, job) | _status_facts(tasks) | _progress_facts(project, job, tasks) for job, tasks in found
    ]
    if json:
        show_json({"jobs": listed})
    elif listed:
        for job, record in zip(listed, ours, strict=True):
            if job["state"] == "FAILED" and (lines := record.failed_lines(project)):
                job["reason"] = f"command {format_indices(lines)} failed; see torchkiln logs {record.id}_{lines[0]}"
            job["reason"] = job["reason"] or (f"exit code {job['exit_code']}" if job["exit_code"] else "")
        header = ("job", "name", "state", "elapsed", "requeues", "last output", "command", "reason", "log")
        show_table(header, map(_row, listed))
    else:
        show("no job has been submitted from here")


def command_of(job: jobs.Job) -> str:
    """Return a job's command as it would be typed. A record of the first release has none."""
    if job.sbatch is not None:
        return shlex.join(["sbatch", *job.sbatch])
    words, kind = job.spec.command if job.spec else (), job.batch.work.kind if job.batch else ""
    if kind in ("each", "line"):
        return f"{counted(len(words), 'command')}: {words[0]}"
    return shlex.join(["torchkiln-bench", *words] if kind == "bench" else words)


def _row(job: dict[str, Any]) -> list[str]:
    command = re.sub(r"\s+", " ", job["command"]).encode(errors="replace").decode()
    if len(command) > _LONGEST_COMMAND:  # the runs of one script differ in their last words
        command = f"{command[: _LONGEST_COMMAND // 2]}...{command[-_LONGEST_COMMAND // 2 :]}"
    return [
        job["id"],
        job["name"],
        job["state"] + (f" ({job['mark']})" if job["mark"] else ""),
        "" if job["elapsed_s"] is None else format_duration(job["elapsed_s"]),
        "" if job["requeues"] is None else str(job["requeues"]),
        "" if job["output_age_s"] is None else f"{duration(job['output_age_s'])} ago",
        command,
        job["reason"],
        job["log"],
    ]


def _progress_facts(project: Project, job: jobs.Job, tasks: Tasks) -> dict[str, Any]:
    now = progress(project, job, tasks)
    times = {"elapsed_s": now.elapsed, "output_age_s": now.output_age}
    return {"command": command_of(job), "requeues": now.requeues, "mark": now.mark, **times}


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
        job.model_dump(mode="json", exclude={"spec", "batch", "controller", "superseded", "user", "sbatch"})
        | paths
        | {"images": images, "run": Path(job.spec.recording.path).name if job.spec and job.spec.recording else None}
    )
