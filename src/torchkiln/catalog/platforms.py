"""CPU architectures, read from platforms.toml."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import tomli

from torchkiln.system.errors import InputError, Unavailable, suggest


@dataclass(frozen=True)
class Platform:
    name: str
    machine: str
    conda_subdir: str
    suffix: str
    selectors: list[str] = field(compare=False)
    oci_architecture: str
    loader: str
    page_size: int
    library_triplet: str
    elf_machine: int
    sif_architecture: str
    linker_cache_flags: int

    def suffixed(self, name: str) -> str:
        """Return the name of a lock or an image for this platform."""
        return name.removesuffix(self.suffix) + self.suffix


_TABLES = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
PLATFORMS = [Platform(name, **row) for name, row in _TABLES.items()]
DEFAULT_PLATFORM = PLATFORMS[0]


def find_platform(name: str) -> Platform:
    """Return the platform that a name stands for, as torchkiln, uname, conda or Docker spells it."""
    for each in PLATFORMS:
        spellings = (
            each.name,
            each.machine,
            each.conda_subdir,
            each.oci_architecture,
            f"linux/{each.oci_architecture}",
        )
        if name.strip().lower() in spellings:
            return each
    raise InputError(f"unknown platform {name!r}", suggest(name, [each.name for each in PLATFORMS]))


def own_platform() -> Platform:
    """Return this machine's platform, or the usual one on a machine that can only read locks and results."""
    return _of_this_host() or DEFAULT_PLATFORM


def host_platform() -> Platform:
    """Return this machine's platform, which the tools follow. Packages follow the lock's."""
    if platform := _of_this_host():
        return platform
    host, known = os.uname(), " and ".join(platform.machine for platform in PLATFORMS)
    message = f"torchkiln locks and builds on Linux {known}, not {host.sysname} {host.machine}"
    raise Unavailable(message, "run it on the cluster's login node")


def _of_this_host() -> Platform | None:
    host = os.uname()
    return next((each for each in PLATFORMS if (host.sysname, host.machine) == ("Linux", each.machine)), None)
