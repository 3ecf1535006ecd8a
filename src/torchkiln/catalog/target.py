"""The machine that a lock is made for, which is never asked of the machine that makes it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from torchkiln.catalog.platforms import Platform

PYTHONS = tuple(f"3.{minor}" for minor in range(19, 5, -1))
"""A wheel may be for any of these Pythons. The newest comes first."""

_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class Target:
    platform: Platform
    python: str
    glibc: str

    @property
    def uv_platform(self) -> str:
        return f"{self.platform.machine}-manylinux_{self.glibc.replace('.', '_')}"

    def best_wheel(self, filenames: Iterable[str]) -> str | None:
        """Return the file that pip would prefer on this target."""
        ranks = _ranks(self)
        fitting = [(ranks[tag], name) for name in filenames for tag in _tags(name) if tag in ranks]
        return min(fitting)[1] if fitting else None


@cache
def _tags(filename: str) -> frozenset[tags.Tag]:
    try:
        return parse_wheel_filename(filename)[3]
    except InvalidWheelFilename:
        return frozenset()


@cache
def _ranks(target: Target) -> dict[tags.Tag, int]:
    platforms, machine = [], target.platform.machine
    for minor in range(int(target.glibc.partition(".")[2]), 4, -1):
        platforms.append(f"manylinux_2_{minor}_{machine}")
        if minor in _OLD_NAMES:
            platforms.append(f"{_OLD_NAMES[minor]}_{machine}")
    platforms.append(f"linux_{machine}")  # PyTorch's index has this tag up to torch 2.6
    version = (3, int(target.python.partition(".")[2]))
    interpreter = f"cp3{version[1]}"
    abi = interpreter + ("m" if version < (3, 8) else "")
    ordered = [
        *tags.cpython_tags(version, [abi], platforms),
        *tags.compatible_tags(version, interpreter, platforms),
    ]
    return {tag: rank for rank, tag in enumerate(ordered)}
