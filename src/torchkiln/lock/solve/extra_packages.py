"""Solving the packages of --with around an image, whose own packages all stay as they are."""

from collections.abc import Sequence
from pathlib import Path

from torchkiln.catalog.flavors import CORE
from torchkiln.catalog.target import Target
from torchkiln.lock.attempt import PipProblem, Solution
from torchkiln.lock.conflict import Conflict, Kind
from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.cutoff import Cutoff
from torchkiln.lock.solve.index_relay import relaying
from torchkiln.lock.solve.local_index import Stub
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.lock.solve.pip_solver import PipSolver
from torchkiln.project.model import Project
from torchkiln.spec.model import PipItem, Spec
from torchkiln.system.errors import InputError, Unsatisfiable

_ATTEMPTS = 4


def solve_around(
    project: Project, spec: Spec, items: Sequence[PipItem], installed: Sequence[Stub], target: Target, work: Path
) -> list[tuple[PipPackage, Path]]:
    """Return each package that the image lacks, with its downloaded file. The spec gives the indexes."""
    others = OtherIndexes(project, spec.of_kind("index", "links"), [item.name for item in items], spec.without_pypi)
    python = next(stub.version for stub in installed if stub.name == "python")
    problem = PipProblem(target, python, Cutoff(None), items, stubs=[s for s in installed if s.name != "python"])
    with relaying(project, others.for_relay) as relay:
        solver = PipSolver(project, work.resolve(), others, relay)
        for _ in range(_ATTEMPTS):
            if isinstance(outcome := solver.solve(problem), Solution) or outcome.kind is not Kind.UNFINISHED:
                break
        if isinstance(outcome, Conflict):
            raise _explained(outcome, items)
        public = [package.name for package in outcome.pip if package.index == "pypi"]
        others.refuse_doubtful(public)
        if public and spec.without_pypi:
            message = f"the spec turns PyPI off ({spec.without_pypi}), and its own sources lack {public[0]}"
            raise InputError(message, "put it there, or let PyPI serve the rest, as --extra-index-url does")
        for package in outcome.pip:
            if package.name in CORE or package.filename not in solver.files:
                why = "must be built for the image's torch" if package.name in CORE else "is on no index"
                raise InputError(f"--with cannot add {package.name}, which {why}", add_instead(items))
        return [(package, relay.download(solver.files[package.filename])) for package in outcome.pip]


def add_instead(items: Sequence[PipItem]) -> str:
    return f"put it into the image: torchkiln add {' '.join(item.name for item in items)}"


def _explained(conflict: Conflict, items: Sequence[PipItem]) -> Exception:
    if not isinstance(conflict.error, Unsatisfiable):
        return conflict.error
    message = f"{' and '.join(map(str, items))} cannot be added to the image's packages, which --with never changes"
    return Unsatisfiable(message, f"check the name and the version, or {add_instead(items)}", conflict.error.detail)
