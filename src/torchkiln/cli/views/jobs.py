"""Submitting a planned job while telling the user about it, and listing jobs."""

import sys
from collections.abc import Sequence
from typing import Any

from torchkiln.cli.terminal import show, show_json, show_table
from torchkiln.cluster import jobs, slurm
from torchkiln.cluster.cost import cost_of
from torchkiln.cluster.script import JobPlan
from torchkiln.files import LOG_FILES, ignore_in_git
from torchkiln.project import Project


def submit_job(project: Project, plan: JobPlan, *, script_only: bool, wait: bool, json: bool, dry_run: bool) -> int:
    cost = cost_of(plan.allocation)
    facts: dict[str, object] = {"cost": cost and {"amount": cost.amount, "unit": cost.unit}}
    if not dry_run:  # Slurm opens the log before the script starts, and fails in silence if it cannot
        ignore_in_git(plan.logs, LOG_FILES)
    if script_only or dry_run:
        if json:
            show_json(facts | {"text": plan.script})
        else:
            sys.stdout.buffer.write(plan.script.encode())
        return 0
    job, code = jobs.submit(project, plan), 0
    facts |= _job_facts(project, job)
    project.reporter.note(f"submitted job {job.id}; its log is {facts['log']}")
    if wait:
        try:
            end = jobs.follow(
                project, job, lambda text: print(text, end="", file=sys.stderr if json else None, flush=True)
            )
        except KeyboardInterrupt:
            project.reporter.note(f"job {job.id} goes on; `torchkiln jobs --cancel {job.id}` ends it")
            raise
        project.reporter.note(
            f"job {job.id}: {end.state}{'; ask for more with --time' if end.state == 'TIMEOUT' else ''}"
        )
        code = end.exit_code
        facts |= {"state": end.state, "exit_code": code}
    if json:
        show_json(facts)
    elif not wait:
        show(job.id)
    return code


def show_jobs(project: Project, ours: Sequence[jobs.Job], *, json: bool) -> None:
    queues = {cluster: slurm.queued(cluster) for cluster in {job.cluster for job in ours}}
    facts, rows = [], []
    for job in ours:
        now = jobs.status(project, job, queues[job.cluster])
        code = now.exit_code if now.over and now.state != "UNKNOWN" else None
        facts.append(_job_facts(project, job) | {"state": now.state, "reason": now.reason, "exit_code": code})
        rows.append(
            (job.id, job.name, now.state, now.reason or (f"exit code {code}" if code else ""), str(facts[-1]["log"]))
        )
    if json:
        show_json({"jobs": facts})
    elif rows:
        show_table(("job", "name", "state", "reason", "log"), rows)
    else:
        show("no job has been submitted from here")


def _job_facts(project: Project, job: jobs.Job) -> dict[str, Any]:
    """Return the record with its paths as they would be typed here."""
    paths = {"log": project.label(project.root / job.log), "script": project.label(project.root / job.script)}
    images = [project.label(project.root / image) for image in job.images]
    return job.model_dump(mode="json") | paths | {"images": images}
