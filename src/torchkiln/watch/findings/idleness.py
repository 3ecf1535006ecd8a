"""Whether a job has stalled, and whom its ranks wait for."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from ..record import Rank, Standstill, Task
from ..stacks import details, folded, named, place
from ..wording import duration
from .case import Case, Finding
from .tracebacks import TIMED_OUT

STALLED, GPUS_IDLE = "no rank had moved", "its GPUs had been idle"
_BUSY_CORES = 0.25
_STALE_SECONDS = 60
_MOST_GROUPS = 3
# With DDP or NCCL, a rank waits for the others inside one of these.
_WAITS = ("/torch/autograd/", "/torch/nn/parallel/distributed.py", "/torch/distributed/", "/torch/cuda/__init__.py")


def stalled(case: Case) -> Finding | None:
    if not case.tasks or case.state == "COMPLETED":
        return None
    timed_out = case.failed and bool(TIMED_OUT.search(case.log))
    if case.failed and not timed_out and case.state != "UNKNOWN":
        return None
    last = max(task.seen for task in case.tasks)
    if case.running:
        still = _standstill(case.tasks, last, slack=0)
    else:
        # NCCL's watchdog takes its time to end a rank.
        moment = min((task.terminated for task in case.tasks if task.terminated), default=last)
        still = _standstill(case.tasks, moment, slack=120 if timed_out else 10)
    if not still:
        return None
    is_certain = timed_out or case.stopped.startswith(STALLED)
    return _finding(case, still) if is_certain or still.end - still.start >= _patience(case, still) else None


def reason_to_stop(tasks: Sequence[Task], now: float, seconds: float) -> str:
    """Return why --stop-if-idle is to end the job, or nothing. Without a fresh word from each task, it goes on."""
    living = [task for task in tasks if not task.ended]
    if not living or any(now - task.seen > _STALE_SECONDS for task in living):
        return ""
    still = _standstill(tasks, now, slack=0)
    if still and still.end - still.start >= seconds:
        return f"{STALLED} for {duration(still.end - still.start)}"
    with_gpus = [task for task in living if any(span.gpus for span in task.spans)]
    idle = min((task.seen - task.gpus_idle_since for task in with_gpus), default=0)
    return f"{GPUS_IDLE} for {duration(idle)}" if idle >= seconds else ""


def _standstill(tasks: Sequence[Task], moment: float, slack: float) -> Standstill | None:
    """Return the time in which all tasks stood still, if it lasted until that moment. Its cores are the busiest's."""
    parts, gone = [], []
    for task in tasks:
        still = task.standstill
        if task.ended and task.seen < moment - slack:
            gone.append(task)
        elif still and still.end >= min(task.seen, moment) - slack:
            parts.append(still)
        else:
            return None
    if not parts:
        return None
    start = max(*(part.start for part in parts), *(task.seen for task in gone), 0)
    ranks = [rank for part in parts for rank in part.ranks]
    ranks += [replace(rank, ended=True) for task in gone for rank in task.ranks]
    whole = Standstill(start, min(part.end for part in parts), max(part.cores for part in parts), ranks)
    # One long call that keeps a core busy is work, unless other ranks are held up by it.
    is_held_up = len(ranks) > 1 and (any(_waits(rank) for rank in ranks) or _gpus_spin(tasks))
    return whole if whole.end > whole.start and (whole.cores < _BUSY_CORES or is_held_up) else None


def _waits(rank: Rank) -> bool:
    in_torch = any(sign in file for file, _, _ in rank.stack[-1:] for sign in _WAITS)
    return not rank.ended and (rank.activity == "collective" or in_torch)


def _gpus_spin(tasks: Sequence[Task]) -> bool:
    return any(gpu.spins for task in tasks for span in task.spans[-3:] for gpu in span.gpus.values())


def _patience(case: Case, still: Standstill) -> float:
    """Return how long a standstill must last to count. A job that has run for long, or paused before, gets longer."""
    if any(rank.activity in ("saving", "importing") and not rank.ended for rank in still.ranks):
        least = 600.0
    elif not case.running:
        least = 20
    else:
        least = 60 if still.cores < _BUSY_CORES and any(_waits(rank) for rank in still.ranks) else 120
    before = still.start - min(task.start for task in case.tasks)
    return max(least, min(300, before / 2), 2 * max(task.longest_pause for task in case.tasks))


def _awaited(still: Standstill) -> list[Rank]:
    """Return the ranks that hold up the others: those that do not wait, or else the odd ones out."""
    groups = folded(rank for rank in still.ranks if not rank.ended)
    gone = [rank for rank in still.ranks if rank.ended]
    absent = [group for group in groups if not _waits(group[0])]
    if absent and len(absent) < len(groups):
        return [rank for group in absent for rank in group]
    if gone and not absent:
        return gone
    is_odd = len(groups) > 1 and len(groups[0]) < len(groups[1])
    return groups[0] if is_odd or (len(groups) == 1 and len(groups[0]) == 1) else []


def _finding(case: Case, still: Standstill) -> Finding:
    seconds, awaited = still.end - still.start, _awaited(still)
    others = [rank for rank in still.ranks if rank not in awaited and not rank.ended]
    lasted = f"nothing {'has ' if case.running else ''}moved for {duration(seconds)}"
    evidence = [f"{named(group)}: {_position(group[0])}" for group in folded(others)[-_MOST_GROUPS:]]
    if awaited and awaited[0].ended:
        summary = f"{lasted}; the others wait for {named(awaited)}, which has ended"
        advice = "make every rank take the same number of steps, and call the same collectives"
    elif awaited and others:
        summary = f"{lasted}; the others wait for {named(awaited)}, at {place(awaited[0].stack)}"
        advice = "find what holds that line up; every rank must reach the same collectives, in the same order"
    elif awaited:
        summary = f"{lasted}; the program is at {place(awaited[0].stack)}"
        advice = "find what that line waits for"
    else:
        summary = lasted
        advice = "check that the ranks call the same collectives in the same order, and can reach each other"
        advice = advice if others else "find what the command waits for; it runs no Python that could be sampled"
    evidence.append("in that time the job printed nothing, and read and wrote next to nothing")
    facts = {
        "seconds": round(seconds),
        "rank": awaited[0].number if awaited else None,
        "waiting_ranks": sorted(rank.number for rank in others),
        **details(awaited[0].stack if awaited and not awaited[0].ended else []),
    }
    cause = f"at {place(awaited[0].stack)}" if awaited else ""
    return Finding(
        "stalled", summary, evidence, f"{advice}; `torchkiln explain --stacks` shows every rank", facts, cause
    )


def _position(rank: Rank) -> str:
    inside = f" ({rank.stack[-1][2]})" if rank.stack and rank.activity == "collective" else ""
    return f"{'in a collective' if inside else 'waiting'}{inside} at {place(rank.stack)}"
