"""Limits that packages have but do not declare as dependencies, found by looking at a solution."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from datetime import date

from packaging.version import Version

from torchkiln.catalog.flavors import CORE
from torchkiln.lock.attempt import Outcome, PipProblem, Solution
from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.local_index import UNDATED
from torchkiln.lock.solve.pip_solver import PipSolver
from torchkiln.spec.model import LockedVersion, PipItem
from torchkiln.spec.rules import matches
from torchkiln.system.text import Origin

# NumPy 2's first release candidate came out on this date, so no earlier wheel can be compiled for it.
_NUMPY_2 = date(2024, 3, 30)


def unproven(solved: Sequence[PipPackage], in_use: Sequence[LockedVersion | PipPackage]) -> list[PipPackage]:
    """Return the plain wheels whose versions neither another tool's lock nor an old one of ours has had in use."""
    known = {(each.name, each.version) for each in in_use}
    new = (package for package in solved if (package.name, package.version) not in known)
    return [p for p in new if not (p.from_source or p.url or p.name in CORE or matches("pip.cuda", p.name))]


def solve_with_extras(solver: PipSolver, problem: PipProblem, solution: Solution) -> Outcome:
    """Solve again with each unproven package's `torch` extra. Each package that has to go down gets a limit."""
    extras = [PipItem(package.name, "", Origin(""), ("pytorch", "torch")) for package in solution.unproven]
    if solver.is_known_to_allow(solution, extras):
        return Solution(problem, solution.pip)
    outcome = solver.solve(replace(problem, items=[*problem.items, *extras], kept=solution.pip))
    if not isinstance(outcome, Solution):
        return outcome
    versions = outcome.wheels
    lowered = [p.name for p in solution.unproven if Version(versions.get(p.name, p.version)) < Version(p.version)]
    # Most of the others only follow the spec's own packages down, and the next attempt looks at them again.
    names = [item.name for item in problem.items if item.name in lowered] or lowered
    why = "later releases need another torch, as a package's `torch` extra says"
    return replace(outcome, limits=[(f"{name}<={versions[name]}", why) for name in names])


def limit_on_numpy(solver: PipSolver, solution: Solution) -> list[tuple[str, str]]:
    """Return a limit if NumPy 2 stands beside a wheel that was compiled against NumPy 1."""
    for package in solution.pip if re.match(r"[2-9]", solution.versions.get("numpy", "")) else ():
        link = solver.files.get(package.filename)
        is_old = link and link.uploaded and UNDATED < link.uploaded < _NUMPY_2
        if link and is_old and re.search(r"-cp3\d+-[^-]+-\w*linux", link.filename):
            with zipfile.ZipFile(solver.relay.download(link)) as wheel:  # which a build needs anyway
                compiled = (name for name in wheel.namelist() if name.endswith(".so") and ".libs/" not in name)
                if any(b"_ARRAY_API" in wheel.read(name) for name in compiled):
                    return [("numpy<2", f"{package.name} {package.version} was compiled against NumPy 1")]
    return []
