"""What a workload takes when nothing disturbs it, and how far that can be trusted.

Other work on a machine only ever adds time, and often for seconds on end, so medians of two runs can differ by a
quarter. Each process is therefore represented by its best sample, and a run by the faster half of its processes.
"""

from dataclasses import dataclass
from functools import cache
from math import ceil, exp, inf, log, sqrt
from statistics import fmean, pvariance
from typing import Literal

from scipy.special import stdtrit

from torchkiln.results.model import Measurement

Verdict = Literal["faster", "slower", "same", "inconclusive"]

CONFIDENCE = 0.95
_NOTICEABLE, _SAME = 1.05, 1.10
# What a machine drifts by between two runs, which neither run can see. Imports also depend on its disks.
_DRIFT, _IMPORT_DRIFT = 0.02, 0.07
_FEWEST_PROCESSES = 3
# What processes are taken to differ by when there are too few to tell.
_ASSUMED_SPREAD = 0.10


@dataclass(frozen=True)
class Estimate:
    seconds: float
    variance: float
    """Of its logarithm."""
    freedom: float


def estimate(measurement: Measurement) -> Estimate:
    """A mean that is trimmed on one side, with Yuen's variance."""
    logs = sorted(log(min(samples)) for samples in measurement.by_process)
    if len(logs) < _FEWEST_PROCESSES:
        return Estimate(exp(logs[0]), _ASSUMED_SPREAD**2, inf)
    kept = max(_FEWEST_PROCESSES, ceil(len(logs) / 2))
    squares = len(logs) * pvariance([min(each, logs[kept - 1]) for each in logs])
    seen = squares / (kept * (kept - 1))
    variance = seen + (_DRIFT if measurement.rate else _IMPORT_DRIFT) ** 2
    return Estimate(exp(fmean(logs[:kept])), variance, (kept - 1) * (variance / seen) ** 2 if seen else inf)


@cache
def _quantile(freedom: float) -> float:
    return float(stdtrit(min(freedom, 1e6), (1 + CONFIDENCE) / 2))


def margin(*estimates: Estimate) -> float:
    """The factor by which one time, or the ratio of two, may be off: Welch's interval, on a log scale."""
    variance, weight = sum(e.variance for e in estimates), sum(e.variance**2 / e.freedom for e in estimates)
    return exp(_quantile(variance**2 / weight if weight else inf) * sqrt(variance))


def ratio(a: Measurement, b: Measurement) -> tuple[float, tuple[float, float] | None]:
    """B's time over A's, and its interval. A lone reading, such as one import, has none."""
    old, new = estimate(a), estimate(b)
    value, factor = new.seconds / old.seconds, margin(old, new)
    return value, (value / factor, value * factor) if min(len(a.samples_s), len(b.samples_s)) > 1 else None


def verdict(interval: tuple[float, float] | None) -> Verdict:
    low, high = interval or (0, inf)
    if low > _NOTICEABLE:
        return "slower"
    if high < 1 / _NOTICEABLE:
        return "faster"
    return "same" if low > 1 / _SAME and high < _SAME else "inconclusive"
