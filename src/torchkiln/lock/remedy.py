"""Finding the smallest change to the user's own lines that ends a conflict."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from torchkiln.catalog.flavors import CONDA_NAMES
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.refresh import new_lock
from torchkiln.project.model import Project
from torchkiln.spec.model import Spec
from torchkiln.system.errors import KilnError, Unsatisfiable
from torchkiln.system.reporter import Reporter

_MOST_TRIALS = 5


def with_remedy(project: Project, plan: LockPlan, spec: Spec, error: KilnError, work: Path) -> KilnError:
    """Loosen or remove one of the lines that the error names at a time, and give the first that solves as its hint."""
    if not error.detail or "GLIBC" in error.hint:  # only a solver's errors lack a remedy of their own
        return error
    quiet = replace(project, reporter=Reporter())
    with project.reporter.stage("Looking for the smallest change that solves"):
        for line, name, changed in islice(_changes(spec, error), _MOST_TRIALS):
            with suppress(KilnError):
                lock = new_lock(quiet, plan, changed, work, thorough=False)
                version = lock.versions.get(name) or lock.versions.get(CONDA_NAMES.get(name, ""), "")
                version = lock.python_series if name == "python" else version.partition("+")[0]
                change = f"change {line} to {name}=={version}" if name else f"correct or remove {line}"
                return Unsatisfiable(error.message, f"{change}; the rest then solves", error.detail)
    return error


def _changes(spec: Spec, error: KilnError) -> Iterator[tuple[str, str, Spec]]:
    """Yield each line with its package and the changed spec. A line that is removed has no package."""
    words = set(re.findall(r"[a-z0-9][\w.-]*\w", error.detail.lower()))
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
