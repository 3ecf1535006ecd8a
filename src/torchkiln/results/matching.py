"""Comparing two separate runs sample by sample, at moments when the machine was equally fast.

A neighbour on the same core can slow a workload threefold for a minute on end, and the reference by much less. No
formula can undo that, but two samples whose references agree were disturbed alike.
"""

from collections.abc import Iterator
from math import exp, log, sqrt
from statistics import fmean, median, stdev

from torchkiln.results.model import Measurement

# On a log scale: how near two references must be, and what a whole run can be off by.
_ALIKE, _BIAS = 0.10, 0.06
_ERRORS = 2.5
_NEIGHBOURS, _FEWEST_SAMPLES, _FEWEST_PROCESSES = 8, 4, 2

Readings = list[tuple[float, float]]
"""Each has the logarithm of a sample's reference, and that of the sample over its reference."""


def matched_ratio(a: Measurement, b: Measurement) -> tuple[float, tuple[float, float]] | None:
    """Return B's time over A's with its interval, or None if the runs saw too few moments that were alike."""
    old, new = _readings(a), _readings(b)
    sides = [-each for each in _against(old, new)], list(_against(new, old))
    if min(map(len, sides)) < _FEWEST_PROCESSES:
        return None
    # Each process is one witness, since all of its samples share its luck with memory and cores.
    centre = median([*sides[0], *sides[1]])
    error = sqrt(sum(stdev(side) ** 2 / len(side) for side in sides))
    # A neighbour can come and go between two readings, so matching does not remove all of a machine's change.
    change = _mean_reference(new) - _mean_reference(old)
    low = centre - _BIAS - _ERRORS * error - max(change, 0)
    high = centre + _BIAS + _ERRORS * error - min(change, 0)
    return exp(centre), (exp(low), exp(high))


def _mean_reference(processes: list[Readings]) -> float:
    return fmean(reference for readings in processes for reference, _ in readings)


def _readings(measurement: Measurement) -> list[Readings]:
    """Return each process's readings."""
    if len(measurement.reference_s) != len(measurement.samples_s):
        return []
    references = iter(measurement.reference_s)
    return [
        [(log(beside), log(sample / beside)) for sample, beside in zip(samples, references, strict=False) if beside]
        for samples in measurement.by_process
    ]


def _against(ours: list[Readings], theirs: list[Readings]) -> Iterator[float]:
    """Yield, for each of our processes that can be matched, how much longer it took than their samples did."""
    pool = [reading for process in theirs for reading in process]
    for process in ours:
        differences = []
        for reference, relative in process:
            nearest = sorted((abs(other - reference), value) for other, value in pool)[:_NEIGHBOURS]
            if len(alike := [value for gap, value in nearest if gap < _ALIKE]) >= _FEWEST_SAMPLES:
                differences.append(relative - median(alike))
        if len(differences) >= _FEWEST_SAMPLES:
            yield median(differences)
