"""Whether a project can start in an image, and if not, the command that is most likely to help."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchkiln.lock.auto.cutoff_date import date_of_old_code
from torchkiln.lock.model import Lock
from torchkiln.project.model import Project
from torchkiln.results.check import Check
from torchkiln.results.model import UnmetNeed
from torchkiln.spec.inferred.code import STANDARD, Code, Import
from torchkiln.spec.inferred.entry_points import core_files, startup_imports
from torchkiln.spec.inferred.programs import started_programs
from torchkiln.spec.own_package import OwnPackage
from torchkiln.spec.rules import MODULES, PROGRAMS, REMEDIES
from torchkiln.system.text import Origin

_MOST_NEEDS = 1500
"""More would not fit into one argument of a command line."""


@dataclass(frozen=True)
class Needs:
    imports: Mapping[str, Sequence[Import]]
    """Each entry point runs these when it is loaded."""
    programs: Mapping[str, Origin]

    @property
    def for_the_check(self) -> list[str]:
        imports = dict.fromkeys(_need(each) for each_list in self.imports.values() for each in each_list)
        return [*list(imports)[:_MOST_NEEDS], *(f"!{name}" for name in self.programs)]


@dataclass(frozen=True)
class Readiness:
    ready: Sequence[str] = ()
    """All the imports of these entry points work."""
    blocked: Sequence[str] = ()
    failures: Sequence[tuple[Import, UnmetNeed]] = ()
    """This has the first import that fails in each way."""
    absent_programs: Sequence[tuple[str, Origin, str]] = ()
    """Each of these comes with the place that starts it, and the conda package that has it if one is known."""
    remedy: Sequence[str] = ()
    """These are the arguments of the torchkiln command to run next, if an entry point is blocked."""


def find_needs(code: Code, packages: Sequence[OwnPackage]) -> Needs:
    return Needs(startup_imports(code, packages), started_programs(code, core_files(code)))


def judge_readiness(project: Project, needs: Needs, check: Check, lock: Lock, image: str) -> Readiness:
    """Return what the check's answers mean for the project. `image` is how a command names the image."""
    if check.status == "unchecked":
        return Readiness()
    unmet = {each.need: each for each in check.unmet_needs}
    failures: dict[str, tuple[Import, UnmetNeed]] = {}
    blocked = []
    for entry, imports in needs.imports.items():
        failed = [(each, unmet[_need(each)]) for each in imports if _need(each) in unmet]
        failures |= {cause.failure: (each, cause) for each, cause in failed[::-1] if cause.failure not in failures}
        blocked += [entry] if any(not cause.is_of_the_host for _, cause in failed) else []
    causes = [(each, cause) for each, cause in failures.values() if not cause.is_of_the_host]
    return Readiness(
        ready=[entry for entry in needs.imports if entry not in blocked],
        blocked=blocked,
        failures=list(failures.values()),
        absent_programs=[(n, at, PROGRAMS.get(n, "")) for n, at in needs.programs.items() if f"!{n}" in unmet],
        remedy=_remedy(project, causes, lock, image) if causes else (),
    )


def _need(statement: Import) -> str:
    return f"{statement.path}:{statement.name}" if statement.name else statement.path


def _remedy(project: Project, causes: Sequence[tuple[Import, UnmetNeed]], lock: Lock, image: str) -> list[str]:
    absent = [(each, re.search(r"No module named '(\w+)'", cause.failure)) for each, cause in causes]
    modules = [(each, found[1]) for each, found in absent if found and found[1] not in STANDARD]
    if packages := [each.package if each.module == name else MODULES.get(name, name) for each, name in modules]:
        return ["add", *dict.fromkeys(packages)]
    if libraries := [cause.conda_package for _, cause in causes if cause.conda_package]:
        return ["add", "--conda", *dict.fromkeys(libraries)]
    if pins := [pin for sign, pin in REMEDIES.items() if any(re.search(sign, cause.failure) for _, cause in causes)]:
        return ["add", pins[0]]
    # The module is there and something in it is not, which comes of releases from another time than the code's.
    written = date_of_old_code(project)
    if written and not (lock.record.as_of and lock.record.as_of <= written.date):
        return ["build", "--flavor", lock.record.flavor, "--as-of", str(written.date)]
    return ["run", "--image", image, "--", "python", "-c", str(causes[0][0])]
