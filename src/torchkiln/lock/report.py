"""Telling the user what the search for a lock has decided."""

from collections.abc import Iterator

from packaging.version import Version

from torchkiln.catalog.flavors import COMPANIONS
from torchkiln.catalog.target import PYTHONS, Target
from torchkiln.lock.attempt import Attempt, Solution, Step
from torchkiln.lock.auto.flavor import has_modern_code
from torchkiln.lock.conflict import Conflict
from torchkiln.lock.fallbacks import Ends, failures, solved
from torchkiln.lock.model import Lock
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.repairs import with_needs_of
from torchkiln.lock.solve.diagnosis import glibc_advice, glibc_needed
from torchkiln.lock.solve.prebuilt import server_of
from torchkiln.lock.solve.solver import Solver
from torchkiln.lock.torch.advice import overridden
from torchkiln.lock.torch.sources import TITLES
from torchkiln.project.model import Project
from torchkiln.spec.model import Note, Spec, summarize
from torchkiln.spec.neighbours import behind_the_spec
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.spec.rules import PAIRINGS, matches
from torchkiln.system.text import brief


def silent_sources(project: Project, ends: Ends) -> None:
    """Warn where a flavor may have failed only because the best source of torch did not answer."""
    selected = [end.attempt.selection for end, _ in solved(ends)]
    for attempt, conflict in failures(ends):
        selection, blames_torch = attempt.selection, conflict.concerns_torch and "torch" in conflict.packages
        if blames_torch and selection and selection.silent and selection not in selected:
            project.reporter.warn(f"{selection.silent[0]}; so torch was sought on {TITLES[selection.source]}")


def decisions(project: Project, solver: Solver, ends: Ends, lock: Lock) -> None:
    """Say all that was chosen, added or given up on the way to a lock."""
    (step, solution), asked, reporter = solved(ends)[-1], ends[0].attempt.plan, project.reporter
    plan, selection = step.attempt.plan, step.attempt.selection
    assert selection
    assert asked.spec
    if isinstance(step.outcome, Conflict) and step.outcome.refusing_extra:
        name, needs = step.outcome.refusing_extra
        reporter.warn(f"{name} says in an extra that it needs {needs}, which the pins do not allow")
    for line in (*_about_flavor_and_python(plan, solver.spec, lock), *summarize(_changes(step, solution))):
        reporter.note(line)
    _source_packages(project, solver, solution)
    _other_lock(project, solver.spec, lock)
    for line in (*_about_the_cutoff(solver, solution), *_about_upgrades(plan, lock)):
        reporter.note(line)
    for problem in selection.silent:
        reporter.warn(f"{problem}; took torch {lock.record.torch['torch']} from {TITLES[selection.source]} instead")
    for line in _about_preferences(asked.spec, step.attempt.spec, lock):
        reporter.note(line)
    if plan.flavor != asked.flavor:
        cause = "; ".join(failures(ends)[0][1].error.message.splitlines()[:3]).replace(":;", ":")
        reporter.warn(f"took {plan.flavor.name} instead of {asked.flavor.name}: {cause}")
    if plan.automatic and not has_modern_code(lock.variant):
        modern = [f.name for f in (asked.flavor, *plan.automatic.other_flavors) if has_modern_code(f.variants[0])]
        remedy = f"--flavor {modern[0]} has" if modern else "that needs torch 1.7 or later"
        reporter.warn(f"{plan.flavor.name} has no code for the A100 or any later GPU; {remedy}")


def _changes(step: Step[Attempt], solution: Solution) -> list[Note]:
    """Return the notes of the repairs, with those on the needs that the last solution was left without."""
    attempt, partition = step.attempt, step.attempt.partition
    assert partition
    if isinstance(step.outcome, Solution):
        partition = with_needs_of(step.outcome, attempt.goal, partition)
    why = f"it is built for torch {partition.choice.torch.release} and this flavor"
    paired = [Note("chose", f"{name} {solution.wheels[name]}", why) for name in PAIRINGS if name in solution.wheels]
    published = (
        Note("chose", f"{each.name} from {server_of(each)}", "it is built for this torch, so it need not be compiled")
        for each in partition.prebuilt
    )
    return [*partition.notes, *paired, *published, *attempt.notes]


def _about_flavor_and_python(plan: LockPlan, spec: Spec, lock: Lock) -> Iterator[str]:
    if not plan.automatic:
        yield from (f"{line}; --flavor {plan.flavor.name} overrides it" for line in overridden(spec, plan.flavor))
    elif not (plan.previous or any(pin.ranges == (f"=={lock.python_series}.*",) for pin in spec.python)):
        otherwise = "a pin in the spec or a .python-version file chooses another"
        yield f"Python {lock.python_series}: it suits this torch and the packages' wheels; {otherwise}"


def _about_the_cutoff(solver: Solver, solution: Solution) -> Iterator[str]:
    as_of = solution.problem.cutoff.as_of
    links = {p.name: solver.pip.files.get(p.filename) for p in solution.pip if not matches("pip.cuda", p.name)}
    dates = {name: link.uploaded for name, link in links.items() if link and link.uploaded}
    if solution.problem.cutoff.is_lifted:
        yield f"took the newest pip packages: they have no solution as of {as_of}, or the mirror has no dates"
    elif late := [f"{name} ({uploaded})" for name, uploaded in dates.items() if as_of and uploaded > as_of]:
        yield f"these had to be newer than the cutoff date, {as_of}: {brief(late)}"


def _about_upgrades(plan: LockPlan, lock: Lock) -> Iterator[str]:
    for name in sorted(plan.upgraded & lock.versions.keys() - set(COMPANIONS)):
        if plan.previous and plan.previous.versions.get(name) == lock.versions[name]:
            yield f"{name} stays at {lock.versions[name]}, the newest that the spec and the others allow"


def _about_preferences(asked: Spec, locked: Spec, lock: Lock) -> Iterator[str]:
    """Yield which preferences were followed. The GPUs' pin and a lock's list of Pythons have no line to cite."""
    named = {"torch", *(pin.name for pin in asked.torch)}
    cited = [pin for pin in asked.preferred if len(pin.ranges) == 1 and pin.origin.file]
    cited = [pin for pin in cited if pin.ranges[0] or pin.name not in named]
    held = [*locked.python, *(pin for pin in locked.torch if pin.name in lock.record.torch or not pin.requested)]
    versions = {"python": lock.record.python, **lock.record.torch}
    met = [
        pin for pin in cited if pin.name in versions and pin.allows(Version(Version(versions[pin.name]).base_version))
    ]
    if followed := [pin for pin in cited if pin in (*held, *met)]:
        yield f"following {', '.join(map(str, followed))}"
    for pin in (pin for pin in cited if pin not in followed):
        yield f"not following {pin}: it does not go with the spec, the flavor or the sources"


def _other_lock(project: Project, spec: Spec, lock: Lock) -> None:
    """Say how far the lock follows another tool's."""
    if not spec.locked_in:
        return
    if behind := "; ".join(behind_the_spec(spec)):
        project.reporter.warn(f"{spec.locked_in} is behind {spec.label}, so these were solved again: {behind}")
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


def _source_packages(project: Project, solver: Solver, solution: Solution) -> None:
    """Say what is to be compiled and how that could be avoided."""
    reporter, python = project.reporter, solution.problem.target.python
    if built := ", ".join(f"{package.name} {package.version}" for package in solution.pip if package.from_source):
        reporter.note(f"to be built from source, after torch is installed: {built}")
    older = sorted((each for each in PYTHONS if Version(each) < Version(python)), key=Version, reverse=True)
    for name, links in solution.files.items():
        version = solution.wheels[name]
        wheels = [link.filename for link in links if wheel_identity(link.url) == (name, version)]
        if newer := glibc_needed(project, solver.others, {python}, name, f"=={version}"):
            reporter.note(f"{name} has a wheel for a newer glibc; to use it, {glibc_advice(newer)}")
        elif served := [p for p in older if Target(project.platform, p, project.settings.glibc).best_wheel(wheels)]:
            reporter.warn(
                f"{name} {version} has wheels only up to Python {served[0]}, and seldom compiles for {python}; "
                f"pin python={served[0]}, or allow a later {name}"
            )
