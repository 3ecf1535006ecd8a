"""How much of this machine a build may take."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import ceil
from pathlib import Path

# Login nodes have many cores and many users.
_POLITE_CORES = 4
# What one package takes while it is installed and packed, at most.
_BYTES_PER_CORE = 350 << 20


def usable_cores(environ: Mapping[str, str], root: Path = Path("/")) -> int:
    """Return as many cores as the allocation, the cgroup and their memory allow."""
    allocated = _number(environ.get("SLURM_CPUS_PER_TASK")) or _number(environ.get("SLURM_CPUS_ON_NODE"))
    limits = [len(os.sched_getaffinity(0)), allocated or _POLITE_CORES]
    for quota, period in _cgroup_values(root, ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
        limits.append(ceil(quota / period))
    if memory := usable_memory(environ, root):
        limits.append(memory // _BYTES_PER_CORE)
    return max(1, min(limits))


def usable_memory(environ: Mapping[str, str], root: Path = Path("/")) -> int | None:
    """Return the bytes that the allocation and the cgroup allow, or None if nothing limits them."""
    per_core = _number(environ.get("SLURM_MEM_PER_CPU")) * _number(environ.get("SLURM_CPUS_ON_NODE"))
    limits = [(_number(environ.get("SLURM_MEM_PER_NODE")) or per_core) << 20]
    limits += [limit for [limit] in _cgroup_values(root, ("memory.max",), ("memory.limit_in_bytes",))]
    return min(filter(None, limits), default=None)


def compiler_jobs(environ: Mapping[str, str], cores: int, bytes_each: int) -> int:
    """Return how many compilers may run at once. The user's MAX_JOBS wins."""
    free = re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    limits = [each // bytes_each for each in (usable_memory(environ), free and int(free[1]) << 10) if each]
    return _number(environ.get("MAX_JOBS")) or max(1, min([cores, *limits]))


def _cgroup_values(root: Path, *choices: tuple[str, ...]) -> Iterator[list[int]]:
    """Yield the numbers in each set of files, for our cgroup and those above it, in version 1 and 2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for folder in (Path(path), *Path(path).parents):
                for names in choices:
                    with suppress(OSError):
                        place = root / "sys/fs/cgroup" / controllers / folder.relative_to("/")
                        words = [word for name in names for word in (place / name).read_text().split()]
                        if words and all(word.isdigit() for word in words):  # no limit is "max" or -1
                            yield list(map(int, words))


def _number(text: str | None) -> int:
    return int(text) if text and text.isdigit() else 0
