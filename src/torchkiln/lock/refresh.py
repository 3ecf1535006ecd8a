"""Making a new lock for a plan."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path

from packaging.version import Version

from torchkiln.catalog.flavors import COMPANIONS, CONDA_NAMES, CORE
from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.catalog.target import PYTHONS, Target
from torchkiln.conda.channels import Channels
from torchkiln.conda.install import limit_threads
from torchkiln.conda.lockfile import parse_conda_lock
from torchkiln.lock import store
from torchkiln.lock.model import CONDA_FILE, Lock, LockRecord, PipPackage
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.solve import cuda_tools, glibc
from torchkiln.lock.solve.cutoff import Cutoff
from torchkiln.lock.solve.index_relay import relaying
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.lock.solve.pip_solver import PipSolver
from torchkiln.lock.solve.solver import Solution, Solver
from torchkiln.lock.solve.unknown_names import blame_unknown_names
from torchkiln.lock.torch import advice
from torchkiln.lock.torch.candidates import CandidateSet
from torchkiln.lock.torch.preferences import as_of_day
from torchkiln.lock.torch.selection import select_source
from torchkiln.lock.torch.sources import TITLES
from torchkiln.net.urls import redact
from torchkiln.project.model import Project
from torchkiln.spec.model import CondaItem, Spec, summarize
from torchkiln.spec.neighbours import behind_the_spec
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.spec.rewrite import drop_site_tags
from torchkiln.spec.rules import matches
from torchkiln.system.errors import KilnError, Unavailable, Unsatisfiable
from torchkiln.system.text import brief


class NoSource(KilnError):
    """No source gave a torch of the flavor within the pins. Another flavor may fare better."""

    def __init__(self, cause: KilnError) -> None:
        super().__init__(cause.message)
        self.cause = cause


def new_lock(project: Project, plan: LockPlan, spec: Spec, work: Path, *, thorough: bool = True) -> Lock:
    """Solve the spec. Unless `thorough`, only the best torch and Python are tried."""
    reporter, flavor = project.reporter, plan.flavor
    limit_threads(project.jobs)
    names = [item.name for item in spec.pip if item.name and not item.url]
    others = OtherIndexes(project, spec.of_kind("index", "links"), [*names, *CORE])
    spec = drop_site_tags(spec, others.lists_version)
    if project.settings.nvcc:
        spec = replace(spec, cuda_tools=[*spec.cuda_tools, CondaItem("cuda-nvcc", "", cuda_tools.SETTING)])
    for line in summarize(spec.notes):
        reporter.note(line)
    previous = plan.existing if plan.keep_versions else None
    spec = replace(spec, locked=[each for each in spec.locked if each.name not in plan.upgraded])
    channels = Channels(project, spec.of_kind("channel"), work)
    try:
        selection = select_source(
            project, spec, flavor, plan.source, channels, None if plan.as_of_is_preferred else plan.as_of
        )
    except (Unavailable, Unsatisfiable) as error:
        raise NoSource(error) from error
    choices = _in_order(selection.choices, plan, previous)
    with relaying(project, others.for_relay) as relay:
        cutoff = Cutoff(plan.as_of, plan.as_of_is_preferred)
        cutoff.free(plan.upgraded)
        kept = tuple(each for each in previous.record.pip if each.name not in plan.upgraded) if previous else ()
        pip = PipSolver(project, work.resolve(), others, relay, cutoff, kept, spec, plan.upgraded)
        try:
            solver = Solver(project, spec, selection.source, channels, pip, previous)
            solution = solver.solve(choices, thorough=thorough)
        except Unsatisfiable as error:
            blame_unknown_names(others, spec, error)
            glibc.blame_glibc(project, others, spec, {choice.python for choice in choices}, error)
            if selection.silent and re.search(r"\btorch\b", error.detail):
                reporter.warn(f"{selection.silent[0]}; so torch was sought on {TITLES[selection.source]}")
            raise

    conda_text = solver.conda.locks[solution.conda_inputs]
    conda = {package.name: package.version for package in parse_conda_lock(conda_text, CONDA_FILE)}
    wheels = {package.name: package.version for package in solution.pip}
    record = LockRecord(
        format=1,
        flavor=flavor.name,
        variant=solution.choice.torch.variant.name,
        source=selection.source,
        python=conda["python"],
        torch={name: found for name in CORE if (found := wheels.get(name) or conda.get(CONDA_NAMES[name]))},
        spec=plan.choice,
        as_of=plan.as_of,
        glibc=project.settings.glibc,
        inputs=plan.inputs,
        conda_inputs=solution.conda_inputs,
        requested=tuple(sorted({*solution.partition.requested, *(p.name for p in solution.pip if p.url)})),
        bases=previous.record.bases if previous else {},
        pip=solution.pip,
        as_of_is_preferred=plan.as_of_is_preferred,
        automatic=plan.automatic.number if plan.automatic else previous.record.automatic if previous else 0,
        wider_inputs=spec.wider_digest,
        nvcc=project.settings.nvcc,
        needs=solution.needs,
        gpu_arch=plan.existing.record.gpu_arch if plan.existing and plan.existing.record.flavor == flavor.name else (),
    )
    if project.platform != DEFAULT_PLATFORM:
        record = record.model_copy(update={"format": 2, "platform": project.platform.name})
    lock = store.seal(store.render_lock(record, conda_text, project.label(plan.folder)))
    if not plan.automatic:
        for line in advice.overridden(spec, flavor):
            reporter.note(f"{line}; --flavor {flavor.name} overrides it")
    elif not (previous or any(pin.ranges == (f"=={lock.python_series}.*",) for pin in spec.python)):
        otherwise = "a pin in the spec or a .python-version file chooses another"
        reporter.note(f"Python {lock.python_series}: it suits this torch and the packages' wheels; {otherwise}")
    _report(project, solution, others, names)
    _compare_with_other_lock(project, spec, lock)
    for line in cutoff.describe(pip.upload_days(solution.pip)):
        reporter.note(line)
    for name in sorted(plan.upgraded & lock.versions.keys()) if previous else ():
        if previous and previous.versions.get(name) == lock.versions[name] and name not in COMPANIONS:
            reporter.note(f"{name} stays at {lock.versions[name]}, the newest that the spec and the others allow")
    for problem in selection.silent:
        reporter.warn(f"{problem}; took torch {record.torch['torch']} from {TITLES[selection.source]} instead")
    return lock


def _in_order(choices: list[CandidateSet], plan: LockPlan, previous: Lock | None) -> list[CandidateSet]:
    """Put the old lock's torch and Python first. Under `auto`, the others go by the lock's day."""
    if previous and "torch" in plan.upgraded:
        return sorted(choices, key=lambda choice: choice.python != previous.python_series)
    if plan.automatic or plan.as_of_is_preferred:
        choices = as_of_day(choices, plan.as_of or date.today())
    if not previous:
        return choices
    old = previous.record.variant, previous.record.torch["torch"].partition("+")[0], previous.python_series
    return sorted(
        choices, key=lambda c: (c.torch.variant.name != old[0], str(c.torch.release) != old[1], c.python != old[2])
    )


def _compare_with_other_lock(project: Project, spec: Spec, lock: Lock) -> None:
    if not spec.locked_in:
        return
    if behind := list(behind_the_spec(spec)):
        project.reporter.warn(
            f"{spec.locked_in} is behind {spec.label}, so these were solved again: {'; '.join(behind)}"
        )
    theirs: dict[str, list[str]] = {}
    for each in spec.locked:
        theirs.setdefault(each.name, []).append(each.version.partition("+")[0])
    # The flavor owns CUDA's wheels, and conda's own libraries follow its Python.
    ours = {p.name: p.version for p in lock.record.pip if not matches("pip.cuda", p.name)}
    ours |= {name: lock.versions[name] for name in lock.record.requested if name in lock.versions}
    moved = [
        f"{name} {theirs[name][0]} -> {version}"
        for name, version in ours.items()
        if name in theirs and version.partition("+")[0] not in theirs[name]
    ]
    project.reporter.note(f"kept the versions of {spec.locked_in}" + (f", except {brief(moved, 20)}" if moved else ""))


def _report(project: Project, solution: Solution, others: OtherIndexes, names: Sequence[str]) -> None:
    """Say what was decided on the way. `names` are the pip packages that the spec itself asks for."""
    reporter = project.reporter
    for line in summarize(solution.partition.notes):
        reporter.note(line)
    if built := [package for package in solution.pip if package.from_source]:
        listed = ", ".join(f"{package.name} {package.version}" for package in built)
        reporter.note(f"to be built from source, after torch is installed: {listed}")
    for package in (package for package in built if not package.url):
        if newer := glibc.glibc_needed(project, others, {solution.choice.python}, package.name, f"=={package.version}"):
            reporter.note(f"{package.name} has a wheel for a newer glibc; to use it, {glibc.advice(newer)}")
        elif python := _last_python_with_wheel(project, others, package, solution.choice.python):
            reporter.warn(
                f"{package.name} {package.version} has wheels only up to Python {python}, and seldom compiles for "
                f"{solution.choice.python}; pin python={python}, or allow a later {package.name}"
            )
    public = [package.name for package in solution.pip if package.index == "pypi" and package.name in names]
    for index in (index for index, hides_absence in others.general.items() if hides_absence and public):
        reporter.warn(
            f"{redact(index.url)} ({index.origin}) answers 403 even for a name that does not exist, so a refusal "
            f"cannot be told from absence; check that these are meant to come from PyPI: {brief(public, 20)}"
        )


def _last_python_with_wheel(project: Project, others: OtherIndexes, package: PipPackage, python: str) -> str:
    links = others.files_of(package.name)
    wheels = [link.filename for link in links if wheel_identity(link.url) == (package.name, package.version)]
    older = sorted((each for each in PYTHONS if Version(each) < Version(python)), key=Version, reverse=True)
    return next(
        (each for each in older if Target(project.platform, each, project.settings.glibc).best_wheel(wheels)), ""
    )
