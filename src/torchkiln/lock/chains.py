"""Why a lock has a package: the chains of dependencies that lead to it from the user's own lines."""

import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from email import message_from_bytes

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from torchkiln.lock.model import Lock, PipPackage
from torchkiln.project.model import Project
from torchkiln.spec.model import CondaItem, PipItem, Spec, applies
from torchkiln.spec.rules import RENAMED
from torchkiln.system.cache import Bucket
from torchkiln.system.errors import NotLocked, Unavailable
from torchkiln.system.text import Origin


@dataclass(frozen=True)
class Chain:
    packages: tuple[str, ...]
    """Each of these needs the next."""
    origin: Origin | None
    """This line asks for the first. If there is none, torchkiln added it."""


def chains_to(project: Project, lock: Lock, spec: Spec | None, target: str) -> list[Chain]:
    """Return the shortest chain from each line that leads to the package, the shortest of all first."""
    needs = _graph(project, lock)
    needed_by: dict[str, list[str]] = {}
    for parent, children in needs.items():
        for child in children:
            needed_by.setdefault(child, []).append(parent)
    paths: dict[str, tuple[str, ...]] = {target: (target,)}
    waiting = deque([target])
    while waiting:
        child = waiting.popleft()
        for parent in (each for each in needed_by.get(child, ()) if each not in paths):
            paths[parent] = (parent, *paths[child])
            waiting.append(parent)
    lines = [(name, line.origin) for line in (spec.lines if spec else ()) for name in _locked_as(lock, line)]
    own = [Chain(paths[name], origin) for name, origin in dict.fromkeys(lines) if name in paths]
    tops = [name for name in paths if name not in needed_by] or [target]
    return sorted(own or [Chain(paths[name], None) for name in tops], key=lambda chain: len(chain.packages))


def _locked_as(lock: Lock, line: CondaItem | PipItem) -> list[str]:
    if isinstance(line, PipItem) and not applies(line.marker, lock.record.python, lock.platform):
        return []
    if isinstance(line, PipItem) and not line.name:
        return [each.name for each in lock.record.pip if line.url in (each.url, each.asked)]
    with suppress(NotLocked):  # a rule dropped it
        return [lock.find_package(RENAMED.get(line.name, line.name))]
    return []


def _graph(project: Project, lock: Lock) -> dict[str, list[str]]:
    needs = {package.name: [name for name in package.depends if name in lock.versions] for package in lock.conda}
    for parent, children in (
        _from_wheels(project, lock) if "needs" in lock.record.absent_fields else lock.record.needs
    ).items():
        for child in children:
            with suppress(NotLocked):
                needs.setdefault(parent, []).append(lock.find_package(child))
    return needs


def _from_wheels(project: Project, lock: Lock) -> dict[str, tuple[str, ...]]:
    """Return what the pip packages need by their wheels in the cache, for an older lock that does not say."""
    declared = {each.name: list(_requirements(project, lock, each)) for each in lock.record.pip if not each.from_source}
    markers: dict[str, dict[str, str]] = {
        parent: {canonicalize_name(each.name): str(each.marker or "") for each in reversed(requirements)}
        for parent, requirements in declared.items()
    }

    def holds(marker: str) -> bool:
        return applies(marker, lock.record.python, lock.platform)

    # Nor does it say which extras were asked for, so one counts only for a package that nothing else explains.
    explained = {name for each in markers.values() for name, marker in each.items() if holds(marker)}
    explained |= {*lock.record.requested, *(package.name for package in lock.conda)}
    return {
        parent: tuple(name for name, marker in each.items() if holds(marker) or name not in explained)
        for parent, each in markers.items()
    }


def _requirements(project: Project, lock: Lock, package: PipPackage) -> Iterator[Requirement]:
    wheel = project.cache.path(Bucket.DOWNLOADS) / package.sha256 / package.filename
    if not wheel.is_file():
        message = f"{lock.label} does not record what its pip packages need, and the cache lacks {package.filename}"
        raise Unavailable(message, "build it once; the next change to the lock records that")
    with zipfile.ZipFile(wheel) as archive:
        name = min((name for name in archive.namelist() if name.endswith(".dist-info/METADATA")), key=len)
        for line in message_from_bytes(archive.read(name)).get_all("Requires-Dist", ()):
            with suppress(InvalidRequirement):
                yield Requirement(line)
