"""What a workload takes when nothing disturbs it, and how far that can be trusted.

Other work on a machine only ever adds time, and often for seconds on end, so the medians of two runs can differ by
a third. What is compared is therefore a run's best sample, and the evidence for it is how near other processes came.
A machine that was slow throughout a run shows in that run's reference, and the ratio is corrected for it.
Two images that took turns need none of that: their samples are set side by side.
"""

from dataclasses import dataclass
from itertools import accumulate
from math import comb, exp, hypot, log
from statistics import median
from typing import Literal

from torchkiln.results.model import Measurement

Verdict = Literal["faster", "slower", "same", "inconclusive"]

CONFIDENCE = 0.95
_NOTICEABLE, _SAME = 1.05, 1.10
# On a log scale: what a machine drifts by, which no run can see in itself. Imports also depend on its disks.
_DRIFT, _IMPORT_DRIFT = 0.05, 0.20
# Draw as many processes again from those seen, and 95% of the draws hold one of the best three.
_WITNESSES = 3
_UNCONFIRMED = 0.25
# A gap beyond this says that the other processes were disturbed, more than that the best one was.
_CREDIBLE_GAP, _BEYOND = 0.10, 0.2
# On a quiet machine the median lies within a few percent of the best sample.
_DISTURBED = 1.10
_STEADY_MACHINE = 1.10
# The reference explains most of a gap between processes, but follows a workload only roughly.
_GAP_WITH_REFERENCE, _DOUBT_OF_A_CORRECTION = 0.04, 0.15
_SAME_MOMENT, _FEWEST_TURNS = 1.0, 6
# A process can be a little luckier in its memory layout than another, in all of its turns.
_BIAS_IN_TURNS = 1.01


@dataclass(frozen=True)
class Estimate:
    seconds: float
    doubt: float
    """On a log scale, it might be this much faster on a machine that was never disturbed."""
    drift: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.seconds / exp(self.doubt + self.drift), self.seconds * exp(self.drift)


def estimate(measurement: Measurement) -> Estimate:
    bests = sorted(map(min, measurement.by_process))
    # With no other process to confirm it, the best sample of a busy run may be as disturbed as the typical one is.
    doubt = max(_UNCONFIRMED, log(measurement.median_s / bests[0]))
    if len(bests) >= _WITNESSES:
        gap = log(bests[_WITNESSES - 1] / bests[0])
        doubt = min(gap, _CREDIBLE_GAP + (gap - _CREDIBLE_GAP) * _BEYOND)
    return Estimate(bests[0], doubt, _IMPORT_DRIFT if measurement.workload == "import" else _DRIFT)


def was_disturbed(measurement: Measurement) -> bool:
    return measurement.median_s > _DISTURBED * min(measurement.samples_s)


def _luck(measurement: Measurement) -> float:
    """Return how much wider the interval must be if, on a busy machine, no other process came near the best sample."""
    bests = sorted(map(min, measurement.by_process))[:_WITNESSES]
    return 2 * log(bests[-1] / bests[0]) if was_disturbed(measurement) else 0


def side_by_side(a: Measurement, b: Measurement) -> list[float]:
    """Return the ratio of each of B's turns to the turn of A next to it, in order of size.

    Whatever slowed the machine then slowed both. Empty unless the two took turns, in several processes.
    """
    ours, theirs = _turns(a), _turns(b)
    if not theirs or len(a.by_process) < _WITNESSES:
        return []
    nearest = {moment: min((abs(other - moment), other) for other in theirs) for moment in ours}
    ratios = [theirs[other] / ours[moment] for moment, (gap, other) in nearest.items() if gap < _SAME_MOMENT]
    return sorted(ratios) if len(ratios) >= _FEWEST_TURNS else []


def _turns(measurement: Measurement) -> dict[float, float]:
    """Return the best sample of each turn, by its moment."""
    return dict(sorted(zip(measurement.sampled_at, measurement.samples_s, strict=False), reverse=True))


def _median_interval(ordered: list[float]) -> tuple[float, float]:
    """Return the sign test's interval, which assumes no distribution, so a few disturbed turns do not widen it."""
    count = len(ordered)
    tails = accumulate(comb(count, below) / 2**count for below in range(count))
    outside = sum(tail <= (1 - CONFIDENCE) / 2 for tail in tails) - 1
    return ordered[outside], ordered[-1 - outside]


def ratio(
    a: Measurement, b: Measurement, machine: float | None = None, spread: float = 0
) -> tuple[float, tuple[float, float] | None]:
    """Return B's time over A's, and its interval. A lone reading, such as one import, has none.

    `machine` and `spread` come from results/drift.py.
    """
    if ratios := side_by_side(a, b):
        low, high = _median_interval(ratios)
        return median(ratios), (low / _BIAS_IN_TURNS, high * _BIAS_IN_TURNS)
    old, new = estimate(a), estimate(b)
    value, drift = new.seconds / old.seconds, max(hypot(old.drift, new.drift), spread)
    doubts, ends = [old.doubt, new.doubt], [value]
    if machine and not a.rate:  # an import or a user's step may wait for the disk, and not share the machine's luck
        ends.append(value / machine)
    elif machine:
        ends = [value / machine]
        drift += _DOUBT_OF_A_CORRECTION * abs(log(machine)) + max(_luck(a), _luck(b))
        if not is_steady(machine):
            # Threads that wait for each other can lose twice as much to a busy machine as the reference does.
            value, ends = value / machine, [value / machine, value / machine**2]
        if min(len(a.by_process), len(b.by_process)) >= _WITNESSES:
            doubts = [min(doubt, _GAP_WITH_REFERENCE) for doubt in doubts]
    interval = min(value, min(ends) / exp(doubts[1] + drift)), max(value, max(ends) * exp(doubts[0] + drift))
    return value, interval if min(len(a.samples_s), len(b.samples_s)) > 1 else None


def is_steady(machine: float) -> bool:
    return 1 / _STEADY_MACHINE < machine < _STEADY_MACHINE


def verdict(interval: tuple[float, float] | None) -> Verdict:
    if not interval:
        return "inconclusive"
    low, high = interval
    if low > _NOTICEABLE:
        return "slower"
    if high < 1 / _NOTICEABLE:
        return "faster"
    return "same" if low > 1 / _SAME and high < _SAME else "inconclusive"
