"""Whether a job that has finished asked for far more than it used."""

from __future__ import annotations

import math
from typing import Sequence

from ..record import Task
from ..wording import counted, duration, size
from .case import Case, Finding

_GIB = 1 << 30
# A request is too large if it is over four times the use, and at least this much of it was left over.
_LEFT_OVER = {"mem": 6 * _GIB, "cpus": 5, "time": 45 * 60}
_SHORTEST_RUN = 3


def over_requested(cases: Sequence[Case]) -> Finding | None:
    """Judge one job, or all tasks of an array, which share one request that has to serve the largest."""
    if not all(case.state == "COMPLETED" and case.tasks for case in cases):
        return None
    used = {
        "mem": max(case.peak_memory for case in cases),
        "cpus": max(sum(map(_peak_cores, tasks)) for case in cases for tasks in case.nodes),
        "time": max(case.seconds for case in cases),
    }
    asked = cases[0].tasks[0].asked
    excess = [name for name in asked if asked[name] > 4 * used[name] and asked[name] - used[name] >= _LEFT_OVER[name]]
    if not excess or used["time"] < _SHORTEST_RUN:
        return None
    # Each rank and each of its loader's workers keeps a core, even if it mostly waited.
    processes = max(
        sum(1 + max(0, rank.workers) for task in tasks for rank in task.ranks) for case in cases for tasks in case.nodes
    )
    enough = {
        "mem": math.ceil(1.3 * used["mem"] / _GIB + 0.5) * _GIB,
        "cpus": max(math.ceil(1.25 * used["cpus"]), processes, 1),
        "time": math.ceil(1.5 * used["time"] / 300 + 0.5) * 300,
    }
    enough = {name: min(amount, asked.get(name, amount)) for name, amount in enough.items()}
    excess = [name for name in excess if enough[name] <= asked[name] / 2]
    if not excess:
        return None
    evidence = {
        "mem": f"it used at most {size(used['mem'])} of {size(asked.get('mem', 0))} on a node",
        "cpus": f"it kept at most {used['cpus']:.1f} of {counted(asked.get('cpus', 0), 'CPU')} busy",
        "time": f"it ran for {duration(used['time'])} of {duration(asked.get('time', 0))}",
    }
    options = {
        "mem": f"{math.ceil(enough['mem'] / _GIB)}G",
        "cpus": enough["cpus"],
        "time": f"{math.ceil(enough['time'] / 60)}m",
    }
    served = " ".join(f"--{name} {value}" for name, value in options.items())
    return Finding(
        "over-requested",
        f"it asked for far more {' and '.join(f'--{name}' for name in excess)} than it used",
        [evidence[name] for name in excess],
        f"{served} would have served, and a smaller job starts sooner",
        options,
    )


def _peak_cores(task: Task) -> float:
    return max((span.cpu_seconds / max(1, span.seconds) for span in task.spans), default=0)
