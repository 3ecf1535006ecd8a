"""Solving what no lock holds, once for each cache: torchkiln's own tools and base on Arm, and a host's Python."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from torchkiln.catalog.platforms import DEFAULT_PLATFORM, Platform
from torchkiln.project.model import Project
from torchkiln.system.assets import CONTAINERS
from torchkiln.system.cache import Bucket
from torchkiln.system.errors import Unavailable
from torchkiln.system.files import fingerprint, write_atomic
from torchkiln.system.text import Origin

# The toolchain runs on the host, which may be as old as CentOS 7.
GLIBC = {"toolchain": "2.17", "base": "2.28"}


class _Channel(NamedTuple):
    url: str = "conda-forge"
    origin: Origin = Origin("")


def own_spec(name: str, platform: Platform) -> str:
    """Return the environment.yml of the toolchain or the base, for a platform."""
    text = (CONTAINERS / name / "environment.yml").read_text(encoding="utf-8")
    return text.replace(DEFAULT_PLATFORM.conda_subdir, platform.conda_subdir)


def own_lock_place(project: Project, name: str, platform: Platform) -> Path:
    """Return where the lock of the toolchain or the base is shipped, or else where it is kept once it is solved."""
    shipped = CONTAINERS / platform.suffixed(name) / "conda-lock.yml"
    return shipped if shipped.exists() else _place(project, platform, _dependencies(name, platform))


def own_lock(project: Project, name: str, platform: Platform, *, offline: bool, remedy: str = "") -> Path:
    path = own_lock_place(project, name, platform)
    if not path.exists():
        _solve(project, platform, _dependencies(name, platform), GLIBC[name], f"the {name}", offline, remedy)
    return path


def python_lock(project: Project, version: str, platform: Platform, *, offline: bool) -> Path:
    """Return a lock of this Python. If only other patch releases exist, it is of one of them: bytecode is the same."""
    specs = [f"python =={version}"]
    if not (path := _place(project, platform, specs)).exists():
        series = f"python {version.rpartition('.')[0]}.*"
        _solve(project, platform, specs, GLIBC["toolchain"], f"Python {version}", offline, otherwise=[series])
    return path


def micromamba_lock(project: Project, platform: Platform) -> Path:
    """Return a lock that has micromamba. An export needs none of the other tools."""
    path = own_lock_place(project, "toolchain", platform)
    if not (path.exists() or (path := _place(project, platform, ["micromamba"])).exists()):
        _solve(project, platform, ["micromamba"], GLIBC["toolchain"], "micromamba", offline=False)
    return path


def _dependencies(name: str, platform: Platform) -> list[str]:
    return list(yaml.safe_load(own_spec(name, platform))["dependencies"])


def _place(project: Project, platform: Platform, specs: Sequence[str]) -> Path:
    return project.cache.path(Bucket.PINS) / f"{fingerprint([platform.name, specs])}.yml"


def _solve(
    project: Project,
    platform: Platform,
    specs: Sequence[str],
    glibc: str,
    title: str,
    offline: bool,
    remedy: str = "",
    otherwise: Sequence[str] = (),
) -> None:
    """Solve the specs with rattler and keep the lock in the cache. conda-lock would itself need the toolchain."""
    from torchkiln.conda.channels import Channels, virtual_packages  # slow to import

    title = f"{title} for {platform.name}"
    if offline:
        raise Unavailable(f"--offline, but {title} has not been solved yet", "build once with a network")
    channels, virtual = Channels(project.for_platform(platform), [_Channel()]), virtual_packages(platform, glibc, None)
    with project.reporter.stage(f"Solving {title}"):
        records = channels.solve(specs, virtual) or channels.solve(otherwise or specs, virtual)
    if not records:
        listed = channels.records(re.findall(r"[\w.-]+", spec)[0] for spec in specs)
        lacking = ", ".join(name for name, found in listed.items() if not found) or "some packages"
        hint = "use a mirror that has them" + (f", or {remedy}" if remedy else "")
        raise Unavailable(f"cannot solve {title}: your conda-forge lacks {lacking}", hint)
    packages = [
        {
            "name": record.name.normalized,
            "version": str(record.version),
            "platform": platform.conda_subdir,
            "dependencies": dict(dependency.partition(" ")[::2] for dependency in record.depends),
            "url": channels.stored_address(record.url),
            "hash": {"sha256": (record.sha256 or b"").hex()},
        }
        for record in sorted(records, key=lambda record: record.name.normalized)
    ]
    write_atomic(_place(project, platform, specs), yaml.safe_dump({"package": packages}, sort_keys=False))
