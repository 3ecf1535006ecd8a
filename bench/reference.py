"""Timing the machine itself, with work that no image can change, so that its drift is not blamed on a build."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

_SECONDS = 0.25
_BYTES_PER_THREAD = 4 << 20


def sample(threads: int) -> list[float]:
    """The kernel's random generator is pure arithmetic, and busy neighbours slow it as they do a matrix product."""
    samples: list[float] = []
    buffers = [bytearray(_BYTES_PER_THREAD) for _ in range(threads)]
    with open("/dev/urandom", "rb", buffering=0) as source, ThreadPoolExecutor(threads) as pool:  # noqa: PTH123
        while sum(samples) < _SECONDS:
            start = perf_counter()
            list(pool.map(source.readinto, buffers))
            samples.append(perf_counter() - start)
    return samples


def describe(threads: int, by_process: list[list[float]]) -> dict[str, object]:
    """Only the same kernel does the same work."""
    return {"kernel": os.uname().release, "threads": threads, "best_s": [min(samples) for samples in by_process]}
