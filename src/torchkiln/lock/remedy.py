"""Finding the smallest change to the user's own lines that ends a conflict."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from torchkiln.catalog.flavors import CONDA_NAMES
from torchkiln.lock.attempt import Attempt, first_attempt
from torchkiln.lock.conflict import Conflict
from torchkiln.lock.fallbacks import solved
from torchkiln.lock.solve.solver import search_for_lock
from torchkiln.project.model import Project
from torchkiln.spec.model import Spec
from torchkiln.system.errors import KilnError, Unsatisfiable
from torchkiln.system.reporter import Reporter

_MOST_TRIALS = 5


def with_remedy(project: Project, attempt: Attempt, conflict: Conflict, work: Path) -> KilnError:
    """Return the conflict's error. Its hint is the first change to a single line after which the best torch solves."""
    error, quiet = conflict.error, replace(project, reporter=Reporter())
    if conflict.has_remedy or not conflict.packages:
        return error
    with project.reporter.stage("Looking for the smallest change that solves"):
        for line, name, changed in islice(_changes(attempt.spec, conflict.packages), _MOST_TRIALS):
            with suppress(KilnError), ExitStack() as relays:
                ends = search_for_lock(quiet, first_attempt(attempt.plan, changed), work, relays)[0]
                for _, solution in solved(ends):
                    versions = solution.versions | {"python": solution.problem.target.python}
                    version = (versions.get(name) or versions.get(CONDA_NAMES.get(name, ""), "")).partition("+")[0]
                    change = f"change {line} to {name}=={version}" if name else f"correct or remove {line}"
                    return Unsatisfiable(error.message, f"{change}; the rest then solves", error.detail)
    return error


def _changes(spec: Spec, words: frozenset[str]) -> Iterator[tuple[str, str, Spec]]:
    """Yield each line that the words name, with its package and the changed spec. A removed line has no package."""
    pip = [item for item in spec.pip if item.name in words]
    conda = [item for item in spec.conda if item.name in words]
    for item in (item for item in reversed(pip) if item.specifier):
        loose = [replace(item, specifier="") if each is item else each for each in spec.pip]
        yield f"{item} ({item.origin})", item.name, replace(spec, pip=loose)
    for package in (package for package in reversed(conda) if package.version):
        unpinned = [replace(package, version="", build="") if each is package else each for each in spec.conda]
        yield f"{package} ({package.origin})", package.name, replace(spec, conda=unpinned)
    for pin in (pin for pin in spec.python + spec.torch if any(pin.ranges) and pin.name in words and pin.origin.file):
        python, torch = (
            [replace(pin, ranges=("",)) if each is pin else each for each in pins] for pins in (spec.python, spec.torch)
        )
        yield str(pin), pin.name, replace(spec, python=python, torch=torch)
    for item in pip:
        yield f"{item} ({item.origin})", "", replace(spec, pip=[each for each in spec.pip if each is not item])
