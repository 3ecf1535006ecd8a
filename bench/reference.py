"""Timing the machine itself, with work that no image can change, so that its drift is not blamed on a build."""

from __future__ import annotations

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from time import perf_counter, thread_time
from typing import Iterator

from .facts import listing, read

_SECONDS = 0.25
_BYTES_PER_THREAD = 4 << 20
_BYTES_PER_CORE, _MOST_CORES = 256 << 10, 4
# Threads that spend more than this share of their time waiting for a core have to share it with another program.
_CROWDED = 0.1


def sample(threads: int) -> list[float]:
    """Time the kernel's random generator, which busy neighbours slow as much as they do a matrix product."""
    samples: list[float] = []
    buffers = [bytearray(_BYTES_PER_THREAD) for _ in range(threads)]
    with open("/dev/urandom", "rb", buffering=0) as source, ThreadPoolExecutor(threads) as pool:  # noqa: PTH123
        while sum(samples) < _SECONDS:
            start = perf_counter()
            list(pool.map(source.readinto, buffers))
            samples.append(perf_counter() - start)
    return samples


def describe(threads: int, by_process: list[list[float]]) -> dict[str, object]:
    """Return the reference's record. It names the kernel, since only the same kernel does the same work."""
    return {"kernel": os.uname().release, "threads": threads, "best_s": [min(samples) for samples in by_process]}


class Beside:
    """Times the machine just before and after each round of a step, since a neighbour can come and go in a second."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.readings: dict[int, list[float | None]] = defaultdict(list)
        """Each step has a reading for each round. A round that was crowded has None, as no reading explains it."""
        self._handovers: dict[int, list[float]] = defaultdict(list)

    @contextmanager
    def __call__(self, step: int) -> Iterator[None]:
        before = _slowest_core()
        waited, start = _seconds_waited(), perf_counter()
        yield
        crowded = _seconds_waited() - waited > _CROWDED * self.threads * (perf_counter() - start)
        self.readings[step].append(None if crowded else (before + _slowest_core()) / 2)
        if self.threads > 1 and len(_cores()) > 1:
            with ThreadPoolExecutor(1) as pool:
                self._handovers[step].append(pool.submit(_handover, _cores()).result())

    def handover(self, step: int) -> float | None:
        """Return how long the cores typically took to hand data to each other during a step, if there are several."""
        return median(self._handovers[step]) if self._handovers[step] else None


def _cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))[:_MOST_CORES]


def _handover(cores: list[int]) -> float:
    """Return the CPU time for overwriting what another core has in its cache.

    A host can move a virtual machine's cores apart, so that they no longer share a cache. That adds half to this time
    and a quarter to a short workload's, while each core by itself is as fast as before.
    """
    source, target, times = os.urandom(_BYTES_PER_CORE), memoryview(bytearray(_BYTES_PER_CORE)), []
    for core in cores * 3:
        os.sched_setaffinity(0, {core})
        start = thread_time()
        target[:] = source
        times.append(thread_time() - start)
    return median(times[len(cores) :])  # the first visit to each core also fetches the source


def _slowest_core() -> float:
    """Return the reference's time on the slowest core, which sets the pace of threads that work together."""
    with ThreadPoolExecutor(1) as pool:  # a thread of its own, so that torch's stay where they are
        return max(pool.map(_on_core, _cores()))


def _on_core(core: int) -> float:
    """Return the reference's CPU time on one core. Wall time would include torch's threads, which spin a while."""
    os.sched_setaffinity(0, {core})
    os.urandom(_BYTES_PER_CORE)
    start = thread_time()
    os.urandom(_BYTES_PER_CORE)
    return thread_time() - start


def _seconds_waited() -> float:
    """Return how long our threads have been ready to run and had no core."""
    rows = (read(path).split() for path in listing(Path("/proc/self/task"), "*/schedstat"))
    return sum(int(row[1]) for row in rows if row) / 1e9
