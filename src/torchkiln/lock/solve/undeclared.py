"""Limits that packages have but do not declare as dependencies, found by looking at a solution."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date

from packaging.version import Version

from torchkiln.catalog.flavors import CORE
from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.local_index import UNDATED
from torchkiln.lock.solve.pip_solver import PipProblem, PipSolver
from torchkiln.spec.model import PipItem
from torchkiln.spec.rules import matches
from torchkiln.system.errors import ToolFailed, Unsatisfiable
from torchkiln.system.text import Origin

# NumPy 2's first release candidate came out on this day, so no earlier wheel can be compiled for it.
_NUMPY_2 = date(2024, 3, 30)


def limits_in_extras(
    solver: PipSolver, problem: PipProblem, solved: Sequence[PipPackage], doubted: Sequence[PipPackage]
) -> Iterator[tuple[str, str]]:
    """Yield a limit, with its reason, for each package whose `torch` extra refuses this torch, as transformers' can."""
    plain = [p for p in doubted if not (p.from_source or p.url or p.name in CORE or matches("pip.cuda", p.name))]
    extras = [PipItem(package.name, "", Origin(""), ("pytorch", "torch")) for package in plain]
    trial = replace(solver, previous=tuple(solved), cutoff=replace(solver.cutoff, moved=dict(solver.cutoff.moved)))
    try:
        versions = {p.name: p.version for p in trial.solve(replace(problem, items=[*problem.items, *extras]))}
    except (Unsatisfiable, ToolFailed) as error:
        for name, needs in re.findall(r"([\w.-]+)\[(?:py)?torch\]\S* depends on (torch[<>=][^\s,]+)", error.detail)[:1]:
            solver.project.reporter.warn(f"{name} says in an extra that it needs {needs}, which the pins do not allow")
        return
    lowered = [p.name for p in plain if Version(versions.get(p.name, p.version)) < Version(p.version)]
    # Most of the others only follow the spec's own packages down, and the next round looks at them again.
    for name in [item.name for item in problem.items if item.name in lowered] or lowered:
        yield f"{name}<={versions[name]}", "later releases need another torch, as a package's `torch` extra says"


def limit_on_numpy(
    solver: PipSolver, solved: Sequence[PipPackage], versions: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """Yield a limit if NumPy 2 stands beside a wheel that was compiled against NumPy 1."""
    if not re.match(r"[2-9]", versions.get("numpy", "")):
        return
    for package in solved:
        link = solver.files.get(package.filename)
        is_old = link and link.uploaded and UNDATED < link.uploaded < _NUMPY_2
        if link and is_old and re.search(r"-cp3\d+-[^-]+-\w*linux", link.filename):
            with zipfile.ZipFile(solver.relay.download(link)) as wheel:  # which a build needs anyway
                compiled = (name for name in wheel.namelist() if name.endswith(".so") and ".libs/" not in name)
                if any(b"_ARRAY_API" in wheel.read(name) for name in compiled):
                    yield "numpy<2", f"{package.name} {package.version} was compiled against NumPy 1"
                    return
