"""CPU architectures, read from platforms.toml."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import tomli

from torchkiln.errors import Unavailable


@dataclass(frozen=True)
class Platform:
    name: str
    machine: str
    conda_subdir: str
    selectors: list[str] = field(compare=False)
    oci_architecture: str
    library_triplet: str
    elf_machine: int
    sif_architecture: str
    linker_cache_flags: int


_TABLES = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
PLATFORMS = [Platform(name, **row) for name, row in _TABLES.items()]
DEFAULT_PLATFORM = PLATFORMS[0]


def host_platform() -> Platform:
    """Return this machine's platform, which the tools follow. Packages follow the lock's."""
    host = os.uname()
    for platform in PLATFORMS:
        if (host.sysname, host.machine) == ("Linux", platform.machine):
            return platform
    known = " and ".join(platform.machine for platform in PLATFORMS)
    message = f"torchkiln locks and builds on Linux {known}, not {host.sysname} {host.machine}"
    raise Unavailable(message, "run it on the cluster's login node")
