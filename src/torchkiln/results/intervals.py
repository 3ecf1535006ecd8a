"""What a workload takes when nothing disturbs it, and how far that can be trusted.

Other work on a machine only ever adds time, and often for seconds on end, so the medians of two runs can differ by
a third. What is compared is therefore a run's best sample, and the evidence for it is how near other processes came.
Two images that took turns need none of that: their samples are set side by side.
"""

from bisect import bisect
from dataclasses import dataclass
from math import exp, hypot, log, sqrt
from statistics import fmean, median, stdev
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
_SAME_MOMENT, _BIAS_IN_TURNS = 0.4, 0.02
# The 97.5% point of Student's t, as a series in 1 / degrees of freedom.
_STUDENT = (1.960, 2.372, 2.822, 2.556, 1.590)


@dataclass(frozen=True)
class Estimate:
    seconds: float
    doubt: float
    """On a log scale: how much faster it might be on a machine that was never disturbed."""
    drift: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.seconds / exp(self.doubt + self.drift), self.seconds * exp(self.drift)


def estimate(measurement: Measurement) -> Estimate:
    bests = sorted(map(min, measurement.by_process))
    doubt = _UNCONFIRMED
    if len(bests) >= _WITNESSES:
        gap = log(bests[_WITNESSES - 1] / bests[0])
        doubt = min(gap, _CREDIBLE_GAP + (gap - _CREDIBLE_GAP) * _BEYOND)
    return Estimate(bests[0], doubt, _DRIFT if measurement.rate else _IMPORT_DRIFT)


def side_by_side(a: Measurement, b: Measurement) -> list[float]:
    """For each process of A, the median log ratio to the samples of B that were taken in the same moments.

    Whatever slowed the machine then slowed both. Empty unless the two took turns.
    """
    if len(a.sampled_at) != len(a.samples_s) or len(b.sampled_at) != len(b.samples_s):
        return []
    moments, found = iter(a.sampled_at), []
    for samples in a.by_process:
        logs = []
        for seconds, moment in zip(samples, moments, strict=False):
            first, last = (bisect(b.sampled_at, moment + sign * _SAME_MOMENT) for sign in (-1, 1))
            logs += [log(median(b.samples_s[first:last]) / seconds)] if first < last else []
        found += [median(logs)] if len(logs) >= _WITNESSES else []
    return found if len(found) >= _WITNESSES else []


def ratio(a: Measurement, b: Measurement) -> tuple[float, tuple[float, float] | None]:
    """B's time over A's, and its interval. A lone reading, such as one import, has none."""
    if pairs := side_by_side(a, b):
        middle, freedom = fmean(pairs), len(pairs) - 1
        student = sum(term / freedom**power for power, term in enumerate(_STUDENT))
        margin = hypot(student * stdev(pairs) / sqrt(len(pairs)), _BIAS_IN_TURNS)
        return exp(middle), (exp(middle - margin), exp(middle + margin))
    old, new = estimate(a), estimate(b)
    value, drift = new.seconds / old.seconds, hypot(old.drift, new.drift)
    interval = value / exp(new.doubt + drift), value * exp(old.doubt + drift)
    return value, interval if min(len(a.samples_s), len(b.samples_s)) > 1 else None


def verdict(interval: tuple[float, float] | None) -> Verdict:
    if not interval:
        return "inconclusive"
    low, high = interval
    if low > _NOTICEABLE:
        return "slower"
    if high < 1 / _NOTICEABLE:
        return "faster"
    return "same" if low > 1 / _SAME and high < _SAME else "inconclusive"
