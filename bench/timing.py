"""Timing an operation whose calls may return before the device has finished."""

from __future__ import annotations

import math
from time import perf_counter
from typing import Callable

_WARM_UP_SECONDS = 0.2
# Long enough that reading the clock and synchronizing do not show.
_SAMPLE_SECONDS = 0.05


def sample(
    step: Callable[[], object],
    synchronize: Callable[[], None],
    repeats: int,
    clock: Callable[[], float] = perf_counter,
) -> list[float]:
    """Seconds for one step, `repeats` times over."""

    def timed(calls: int) -> float:
        synchronize()
        start = clock()
        for _ in range(calls):
            step()
        synchronize()
        return (clock() - start) / calls

    timed(1)  # pays for loading kernels and allocating
    warm_up = [timed(1)]
    while sum(warm_up) < _WARM_UP_SECONDS:
        warm_up.append(timed(1))
    calls = math.ceil(_SAMPLE_SECONDS / min(warm_up))
    return [timed(calls) for _ in range(repeats)]
