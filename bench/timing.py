"""Timing operations whose calls may return before the device has finished."""

from __future__ import annotations

import math
from contextlib import nullcontext
from time import perf_counter
from typing import Callable, ContextManager, Sequence

_WARM_UP_SECONDS = 0.05
# Long enough that reading the clock and synchronizing do not show, and short enough that some go undisturbed.
_SAMPLE_SECONDS = 0.005
SAMPLES_PER_ROUND = 2


def sample(
    steps: Sequence[Callable[[], object]],
    synchronize: Callable[[], None],
    seconds: float,
    clock: Callable[[], float] = perf_counter,
    fewest_rounds: int = 2,
    before_round: Callable[[], None] = lambda: None,
    around_step: Callable[[int], ContextManager[object]] = nullcontext,
) -> list[list[float]]:
    """Return many timings of one call of each step. The steps alternate, so a busy spell hits them alike."""

    def timed(step: Callable[[], object], calls: int) -> float:
        synchronize()
        start = clock()
        for _ in range(calls):
            step()
        synchronize()
        return (clock() - start) / calls

    def calls_per_sample(step: Callable[[], object]) -> int:
        timed(step, 1)  # pays for loading kernels and allocating
        warm_up = [timed(step, 1)]
        while sum(warm_up) < _WARM_UP_SECONDS:
            warm_up.append(timed(step, 1))
        return math.ceil(_SAMPLE_SECONDS / min(warm_up))

    calls = [calls_per_sample(step) for step in steps]
    samples: list[list[float]] = [[] for _ in steps]
    rounds, spent = 0, 0.0
    while rounds < fewest_rounds or spent < seconds:
        before_round()
        start = clock()
        for number, step in enumerate(steps):
            with around_step(number):
                step()  # after another step, the first call pays for page faults that a training loop would not
                samples[number].extend(timed(step, calls[number]) for _ in range(SAMPLES_PER_ROUND))
        rounds, spent = rounds + 1, spent + clock() - start
    return samples
