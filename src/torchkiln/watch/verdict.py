"""A job's verdict: what happened, the evidence, and what to change."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping

from .findings.case import Case, Finding, read_case
from .findings.failures import LAST_OUTPUT, failure
from .findings.gpus import gpu_findings, histories, monitor_lines
from .findings.idleness import stalled
from .findings.loader import loader_bound
from .findings.requests import over_requested
from .findings.tracebacks import TIMED_OUT
from .record import joined
from .stacks import last_ranks, stack_lines
from .wording import duration, numbered, size

ACTIVITIES = {
    "computing": "computing",
    "loader": "waiting for the DataLoader",
    "collective": "in collectives",
    "saving": "saving",
    "importing": "importing",
    "starting": "waiting for the first batch",
}
_ENDINGS = {
    "PENDING": "it has not started yet",
    "RUNNING": "it is running",
    "COMPLETED": "it completed",
    "FAILED": "it failed",
    "OUT_OF_MEMORY": "it ran out of memory",
    "TIMEOUT": "it reached its time limit",
    "CANCELLED": "it was cancelled",
    "PREEMPTED": "it was preempted",
    "REQUEUED": "it went back in the queue",
    "UNKNOWN": "it ended, and nothing says how",
}


@dataclass
class Verdict:
    summary: str
    findings: list[Finding]
    use: list[str]
    """These lines say what the job used, whether or not anything is wrong."""

    def lines(self, job: str) -> list[str]:
        lines = [f"verdict on job {job}: {self.summary}", *(f"  {line}" for line in self.use)]
        for finding in self.findings:
            lines += [f"{finding.id}: {finding.summary}", *(f"  {line}" for line in finding.evidence)]
            lines.append(f"  to do: {finding.advice}")
        return lines


def faults(case: Case) -> list[Finding]:
    """Return what is wrong with one run, leaving out what merely follows from another fault."""
    stall, death = stalled(case), failure(case)
    if stall:
        only_gave_up = death and (TIMED_OUT.search(death.summary) or "Aborted" in death.summary)
        return [stall, death] if death and not only_gave_up else [stall]
    loader = loader_bound(case)
    return [*filter(None, (death, loader)), *gpu_findings(case)]


def judge(case: Case) -> Verdict:
    findings = faults(case)
    # A loader that holds a job up needs its spare CPUs.
    if not any(finding.id == "loader-bound" for finding in findings):
        findings += filter(None, [over_requested([case])])
    summary = _ENDINGS.get(case.state, f"its state is {case.state}")
    if case.stopped:
        summary = f"--stop-if-idle ended it, since {case.stopped}"
    elif case.tasks:
        summary += (
            f"{', for' if case.running else ' after'} {duration(case.seconds)}{' so far' if case.running else ''}"
        )
    if case.failed and case.code:
        summary += f", with exit code {case.code}"
    if not findings and case.state != "PENDING":
        summary += "; no fault was found" if case.tasks else "; there are no samples to judge it by"
    if not findings and case.tasks and case.state == "TIMEOUT":
        summary += ", so ask for more with --time, or let it go on with --requeue"
    return Verdict(summary, findings, _use(case))


def judge_by_cause(cases: Mapping[int, Case], noun: str) -> Verdict:
    """Sum up the tasks of an array, or the commands of a sweep, with one finding for each cause."""
    causes: dict[tuple[str, str], dict[int, Finding]] = {}
    states: dict[str, list[int]] = {}
    for number, case in sorted(cases.items()):
        states.setdefault(case.state.lower().replace("_", " "), []).append(number)
        for finding in faults(case):
            causes.setdefault((finding.id, finding.cause), {})[number] = finding
    findings = []
    for members in sorted(causes.values(), key=len, reverse=True):
        number, first = next(iter(members.items()))
        example = f", as in {noun} {number}" if len(members) > 1 else ""
        summary = f"{numbered(noun, members)}{example}: {first.summary}"
        findings.append(replace(first, summary=summary, details={**first.details, "tasks": list(members)}))
    if noun == "task" and not any(finding.id == "loader-bound" for finding in findings):
        findings += filter(None, [over_requested(list(cases.values()))])
    summary = "; ".join(f"{numbered(noun, numbers)}: {state}" for state, numbers in states.items())
    return Verdict(summary + ("" if findings else "; no fault was found"), findings, [])


def sweep_cases(state: str, samples: Path, logs: Path) -> dict[int, Case]:
    """Return each command of a sweep that has started. One that has left no exit code shares the job's state."""
    cases = {}
    for log in logs.glob("*.log"):
        if log.stem.isdecimal():
            own, code = state, None
            with suppress(OSError, ValueError):
                code = int(log.with_suffix(".exit").read_text())
                own = "FAILED" if code else "COMPLETED"
            cases[int(log.stem)] = read_case(own, code, samples / log.stem, log)
    return cases


def labelled_stacks(cases: Mapping[int, Case], noun: str) -> list[str]:
    """Return the stacks of those among several runs that are running, or were stopped."""
    lines = []
    for number, case in sorted(cases.items()):
        stacks = stacks_of(case) if case.stopped or not (case.failed or case.state == "COMPLETED") else []
        lines += [f"{noun} {number}:", *stacks] if stacks else []
    return lines


def stacks_of(case: Case) -> list[str]:
    return stack_lines(last_ranks(case.tasks, running=case.running))


def closing_lines(job: str, state: str, code: int | None, folder: Path, log: Path, monitor: bool) -> list[str]:
    """Return the end of a job's log: the stacks if it was stopped while it hung or at its limit, and the verdict."""
    commands = sweep_cases(state, folder / "watch", log.with_suffix(""))
    if commands:
        verdict, stacks = judge_by_cause(commands, "command"), labelled_stacks(commands, "command")
    else:
        commands = {0: read_case(state, code, folder / "watch", log)}
        verdict, stacks = judge(commands[0]), stacks_of(commands[0])
    was_stopped = state == "TIMEOUT" or any(case.stopped for case in commands.values())
    lines = stacks if was_stopped or any(finding.id == "stalled" for finding in verdict.findings) else []
    if monitor:
        lines += monitor_lines([task for case in commands.values() for task in case.tasks])
    lines += [line for line in verdict.lines(job) if LAST_OUTPUT not in line]  # that stands just above
    return [re.sub(r"[\x00-\x1f\x7f]", "?", line) for line in lines]


def _use(case: Case) -> list[str]:
    spans = [span for task in case.tasks for span in task.spans]
    if not spans or case.seconds < 1:
        return []
    whole, gpus = joined(spans), histories(case.tasks)
    cpus = sum(tasks[0].cpus for tasks in case.nodes)
    used = [f"{whole.cpu_seconds / case.seconds:.1f} of {cpus} CPUs", f"up to {size(case.peak_memory)} of memory"]
    if gpus:
        used.append(f"{sum(gpu.whole.use for gpu in gpus) / len(gpus):.0f}% of its GPUs' time")
    elif any(task.has_gpus for task in case.tasks):
        used.append("GPUs that could not be sampled")
    shares = sorted(((whole.share(name), words) for name, words in ACTIVITIES.items()), reverse=True)
    spent = ", ".join(f"{share:.0%} {words}" for share, words in shares if share >= 0.005)
    return [f"used: {', '.join(used)}", *([f"time: {spent}"] if spent else [])]
