"""Putting a solver's conflict into the user's terms: their own lines, a name that does not exist, or glibc."""

import sys
from dataclasses import replace
from difflib import get_close_matches
from functools import partial

from packaging.specifiers import SpecifierSet

from torchkiln.catalog.target import Target
from torchkiln.lock.conflict import Conflict, Kind
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.lock.solve.partition import Partition
from torchkiln.project.model import Project
from torchkiln.project.settings import GLIBCS
from torchkiln.spec.model import Spec, summarize
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.spec.rules import COMMON, MODULES
from torchkiln.system.errors import Unsatisfiable
from torchkiln.system.tasks import in_parallel


def explained(
    project: Project, others: OtherIndexes, partition: Partition, pythons: set[str], conflict: Conflict
) -> Conflict:
    """Return the conflict with the clearest error that can be given for it."""
    if conflict.kind not in (Kind.PIP, Kind.CONDA):
        return conflict
    spec, error = partition.spec, conflict.error
    if cause := _unknown_names(others, spec, conflict) or _wheels_for_newer_glibc(
        project, others, spec, pythons, conflict
    ):
        return replace(conflict, error=cause, concerns_torch=False, has_remedy=True)
    message = error.message + (_conda_lines(partition, conflict) if conflict.kind is Kind.CONDA else _tried(partition))
    needed = min((glibc for glibc in conflict.glibcs if glibc in GLIBCS), default=project.settings.glibc)
    if GLIBCS.index(needed) > GLIBCS.index(project.settings.glibc):
        return replace(conflict, error=Unsatisfiable(message, glibc_advice(needed), error.detail), has_remedy=True)
    return replace(conflict, error=Unsatisfiable(message, error.hint, error.detail))


def glibc_needed(project: Project, others: OtherIndexes, pythons: set[str], name: str, specifier: str) -> str:
    """Return the `glibc` setting at which these versions first have a wheel. It is empty if that is no newer."""
    wheels = ((link.filename, wheel_identity(link.url)) for link in others.files_of(name))
    files = [filename for filename, wheel in wheels if wheel and wheel[1] in SpecifierSet(specifier)]
    for glibc in GLIBCS[GLIBCS.index(project.settings.glibc) :]:
        if any(Target(project.platform, python, glibc).best_wheel(files) for python in pythons):
            return "" if glibc == project.settings.glibc else glibc
    return ""


def glibc_advice(glibc: str) -> str:
    return f'lock with TORCHKILN_GLIBC={glibc}, or set glibc = "{glibc}" in torchkiln.toml; the built-in base has it'


def _conda_lines(partition: Partition, conflict: Conflict) -> str:
    named = [f"{item} ({item.origin})" for item in partition.conda if item.name in conflict.packages]
    return f": {', '.join(named[:6])}" if named else ""


def _tried(partition: Partition) -> str:
    """Return the lines that say what uv was given: only one torch, and packages that the file has on the conda side."""
    choice = partition.choice
    lines = [f"tried with torch {choice.torch.version} on Python {choice.python}"]
    lines += summarize(note for note in partition.notes if note.action == "moved")
    lines += [
        f"{o.name} {o.version} was withdrawn by its makers" for o in choice.candidates if o.link and o.link.yanked
    ]
    return "".join(f"\n{line}" for line in lines)


def _wheels_for_newer_glibc(
    project: Project, others: OtherIndexes, spec: Spec, pythons: set[str], conflict: Conflict
) -> Unsatisfiable | None:
    blamed = {(i.name, i.specifier): f" ({i.origin})" for i in spec.pip if i.name in conflict.packages and not i.url}
    for name, version in conflict.without_wheel:
        blamed.setdefault((name, f"=={version}"), "")
    for (name, specifier), where in blamed.items():
        if glibc := glibc_needed(project, others, pythons, name, specifier):
            message = f"{name}{specifier}{where} has wheels only for glibc {glibc} or newer"
            return Unsatisfiable(f"{message}, and the lock is for {project.settings.glibc}", glibc_advice(glibc))
    return None


def _unknown_names(others: OtherIndexes, spec: Spec, conflict: Conflict) -> Unsatisfiable | None:
    """Return an error with all the names that no index has, where uv stops at the first."""
    items = [item for item in spec.pip if conflict.lacks_a_name and item.name and not (item.url or item.marker)]
    listed = in_parallel([partial(any, others.files_of(item.name)) for item in items], 8)
    unknown = [item for item, is_listed in zip(items, listed, strict=True) if not is_listed]
    names, remedies = (f"{item.name} ({item.origin})" for item in unknown), (_remedy(item.name) for item in unknown)
    return Unsatisfiable(f"no index has {', '.join(names)}", "; ".join(remedies)) if unknown else None


def _remedy(name: str) -> str:
    if name in sys.stdlib_module_names:
        return f"remove {name}, which is part of Python"
    packages = {module.lower().replace("_", "-"): package for module, package in MODULES.items()}
    meant = packages.get(name) or next(iter(get_close_matches(name, [*COMMON, *MODULES.values()], 1, 0.8)), "")
    return f"write {meant} for {name}" if meant else f"correct {name}, or add the index or the address that has it"
