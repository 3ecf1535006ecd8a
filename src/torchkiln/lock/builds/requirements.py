"""Solving a source package's build requirements, which are installed beside the environment and never in it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.catalog.flavors import CORE, release_date
from torchkiln.catalog.target import Target
from torchkiln.lock.attempt import PipAttempt, PipProblem, Step
from torchkiln.lock.builds.survey import Survey
from torchkiln.lock.conflict import Conflict, Kind
from torchkiln.lock.model import Lock, LockedFile, PipPackage
from torchkiln.lock.repairs import CUTOFF_REPAIRS
from torchkiln.lock.search import search
from torchkiln.lock.solve.cutoff import Cutoff
from torchkiln.lock.solve.index_relay import relaying
from torchkiln.lock.solve.local_index import Stub
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.lock.solve.pip_solver import PipSolver
from torchkiln.lock.torch.preferences import python_release_date
from torchkiln.lock.torch.sources import TITLES
from torchkiln.project.model import Project
from torchkiln.project.uv import BUILD_CONSTRAINT
from torchkiln.spec.model import Address, PipItem, applies
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.rules import LIMITS, MODULES
from torchkiln.system.errors import InputError, Unsatisfiable
from torchkiln.system.text import Origin

# Many a setup.py imports these and does not declare them.
_USUAL_IMPORTS = {"cython", "numpy", "packaging", "psutil", "pybind11", "setuptools-scm"}
_NUMPY_FOR_WHEELS = "oldest-supported-numpy"
_SETTLING = timedelta(days=60)
_FIRST_BACKEND = date(2019, 2, 5)
"""setuptools 40.8 came out then, and no earlier one can build a plain setup.py for uv."""


def packages_used(lock: Lock, package: PipPackage, found: Survey) -> tuple[str, ...]:
    """Return the lock's own packages that the build must see: those that it is compiled against, or only imports."""
    declared = {item.name for item in _declared(lock, found)}
    compiled_against = {*CORE, "numpy", *(each.name for each in lock.sources)}
    undeclared = _imported(found) - declared - _USUAL_IMPORTS - {"pip", "setuptools", "wheel"}
    used = ((declared | _imported(found)) & compiled_against) | undeclared
    return tuple(sorted(used & {*lock.versions, *lock.record.torch} - {package.name}))


def solve_requirements(
    project: Project, lock: Lock, package: PipPackage, found: Survey, work: Path, indexes: Sequence[Address]
) -> tuple[LockedFile, ...]:
    used = packages_used(lock, package, found)
    added = sorted(_imported(found) & _USUAL_IMPORTS) + ["setuptools", "wheel"] * found.uses_setuptools
    items = [*_declared(lock, found), *(PipItem(name, "", Origin("")) for name in added)]
    # torch's own build code imports packaging, through setuptools in older releases.
    items += [PipItem("packaging", "", Origin(""))] if "torch" in used else []
    items = [item for item in items if item.name not in (*used, "ninja" if found.compiles else "")]
    versions = lock.versions | lock.record.torch
    stubs = [Stub(name, Version(versions[name]).public) for name in used if name in (*CORE, "numpy")]
    target = Target(lock.platform, lock.python_series, lock.record.glibc)
    others = OtherIndexes(
        project, indexes, [*(each.name for each in lock.record.pip if each.index not in TITLES), *CORE]
    )
    cutoff = Cutoff(_cutoff_date(lock, package, others, with_torch="torch" in used), is_preferred=True)
    problem = PipProblem(target, lock.record.python, cutoff, items, list(_limits(lock, items, used)), stubs=stubs)
    with relaying(project, others.for_relay) as relay:
        solver = PipSolver(project, work.resolve(), others, relay)
        [end] = search(
            PipAttempt(cutoff=cutoff),
            lambda attempt: Step(attempt, solver.solve(replace(problem, cutoff=attempt.cutoff))),
            CUTOFF_REPAIRS,
        )
    if isinstance(end.outcome, Conflict):
        message = f"the build requirements of {package.name} {package.version} cannot be installed together"
        error = Unsatisfiable(message, "take a version of it that has a wheel", end.outcome.error.detail)
        raise error if end.outcome.kind is Kind.PIP else end.outcome.error
    solved = end.outcome.pip
    if by_address := [each.name for each in solved if each.url]:
        message = f"{package.name} is built with {by_address[0]}, which it asks for by address"
        raise InputError(message, f"list {by_address[0]} in the spec too, at that address")
    return tuple(map(_as_locked_file, solved))


def _as_locked_file(package: PipPackage) -> LockedFile:
    server = {} if package.index == "pypi" else package.model_dump(include={"index", "links"})
    return LockedFile(
        name=package.name, version=package.version, file=package.filename, sha256=package.sha256, **server
    )


def _declared(lock: Lock, found: Survey) -> Iterator[PipItem]:
    for line in found.requires:
        with suppress(InputError):  # old setuptools let lines through that say nothing
            item = parse_requirement(line, Origin(""))
            if applies(item.marker, lock.record.python, lock.platform):
                yield PipItem("numpy", "", item.origin) if item.name == _NUMPY_FOR_WHEELS else item


def _imported(found: Survey) -> set[str]:
    return {MODULES.get(name, name).partition("<")[0].replace("_", "-").lower() for name in found.imports}


def _limits(lock: Lock, items: list[PipItem], used: tuple[str, ...]) -> Iterator[str]:
    """Yield our limit on setuptools, which gives way to a floor that the package declares."""
    limits = [BUILD_CONSTRAINT]
    for rule in LIMITS if "torch" in used else ():
        torches = (each.specifier for each in map(Requirement, rule.beside.split()) if each.name == "torch")
        if rule.limit.startswith("setuptools") and any(lock.torch_release in each for each in torches):
            limits.append(rule.limit)
    declared = [clause for item in items if item.name == "setuptools" for clause in SpecifierSet(item.specifier)]
    floors = [clause.version.removesuffix(".*") for clause in declared if clause.operator[0] in "=>~"]
    yield from (limit for limit in limits if all(floor in Requirement(limit).specifier for floor in floors))


def _cutoff_date(lock: Lock, package: PipPackage, others: OtherIndexes, *, with_torch: bool) -> date | None:
    """Return the date whose tools build a release. Later tools refuse much that was usual in its own time."""
    links = others.files_of(package.name) if package.index == "pypi" else ()
    uploaded = next((link.uploaded for link in links if link.filename == package.filename), None)
    if not uploaded:
        return None
    python = python_release_date(Version(lock.python_series).minor)
    torch = release_date(lock.torch_release) if with_torch else uploaded
    as_of = max(uploaded, python, torch, _FIRST_BACKEND) + _SETTLING
    return as_of if as_of < date.today() else None
