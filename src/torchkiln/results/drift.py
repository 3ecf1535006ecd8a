"""How much of a difference between two separate runs may be the machine's, and not the build's."""

from collections.abc import Sequence
from math import log
from statistics import geometric_mean

from torchkiln.results.model import Measurement, Result

_FEWEST_RUNS, _MOST_RUNS = 3, 20
# On a log scale, the shortest workloads lose up to this share of what a handover between cores does.
_SHARE_OF_HANDOVER = 0.5


def machine_ratio(a: Result, b: Result) -> float | None:
    """Return the reference's time during B over that during A, if both did the same work on the same hardware."""
    old, new = a.reference, b.reference
    if not (old and new) or (old.kernel, old.threads, a.hardware) != (new.kernel, new.threads, b.hardware):
        return None
    return min(new.best_s) / min(old.best_s)


def earlier_spread(a: Result, b: Result, title: str, history: Sequence[Result]) -> float:
    """Return how far apart, on a log scale, other runs of one build have lain on the machine that timed A or B."""
    machines = {(result.host.name, result.hardware, result.threads) for result in (a, b)}
    times: dict[object, list[float]] = {}
    for result in history:
        machine, measurement = (result.host.name, result.hardware, result.threads), result.by_workload.get(title)
        if machine in machines and measurement and result.build and not result.from_build and result not in (a, b):
            times.setdefault((machine, result.build.id, measurement.size), []).append(min(measurement.samples_s))
    repeated = [runs[-_MOST_RUNS:] for runs in times.values() if len(runs) > 1]
    if sum(map(len, repeated)) < _FEWEST_RUNS:
        return 0
    return max(log(max(runs) / min(runs)) for runs in repeated)


def allowing_for_cores(interval: tuple[float, float], a: Measurement, b: Measurement) -> tuple[float, float]:
    """Widen the interval of B over A if the cores were further apart in one run, on the side where that misleads."""
    if not (a.handover_s and b.handover_s):
        return interval
    changes = [typical(b.handover_s) / typical(a.handover_s) for typical in (min, geometric_mean)]
    return interval[0] / max(1, *changes) ** _SHARE_OF_HANDOVER, interval[1] / min(1, *changes) ** _SHARE_OF_HANDOVER
