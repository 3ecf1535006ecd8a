"""Making a new lock for a plan."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.catalog.flavors import CONDA_NAMES, CORE
from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.conda.install import limit_threads
from torchkiln.lock import fidelity, report, store
from torchkiln.lock.attempt import Attempt, Solution, Step, verdict
from torchkiln.lock.builds.solver import solve_builds
from torchkiln.lock.conflict import Conflict, Kind
from torchkiln.lock.fallbacks import Ends, failures, fall_back, following_preferences, solved, torch_with_companion
from torchkiln.lock.model import Lock, LockRecord
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.remedy import with_remedy
from torchkiln.lock.solve.partition import Partition
from torchkiln.lock.solve.solver import Solver, search_for_lock
from torchkiln.project.model import Project
from torchkiln.project.settings import FILE_NAME
from torchkiln.spec.inferred.additions import find_additions
from torchkiln.spec.model import Addition, summarize
from torchkiln.spec.rules import pypi_name
from torchkiln.system.errors import KilnError, Unavailable
from torchkiln.system.text import brief


def new_lock(project: Project, plan: LockPlan, work: Path) -> tuple[LockPlan, Lock]:
    """Return a new lock with the plan that was carried out, which under `auto` may be another flavor's.

    What the README and the code add never stops a lock. Whatever of it is in the way is left out, with a warning.
    """
    assert plan.spec
    limit_threads(project.jobs)
    additions, not_followed = find_additions(project, plan.spec)
    given_up: list[str] = []
    while True:
        try:
            done, lock = _lock_with(project, plan, additions, work)
            break
        except KilnError as error:
            blamed = _named_in(error, additions) or ([] if isinstance(error, Unavailable) else additions)
            if not blamed:
                raise
            additions = [each for each in additions if each not in blamed]
            listed = brief([f"{each.item} ({each.item.origin})" for each in blamed])
            given_up.append(f"left out {listed}, with which there is no lock: {' '.join(error.message.split())[:300]}")
    for line in summarize(not_followed):
        project.reporter.note(line)
    for line in given_up:
        project.reporter.warn(line)
    if lock.record.inferred:
        project.reporter.note(f"to lock only what {plan.choice.path} lists, set infer = false in {FILE_NAME}")
    return done, lock


def _lock_with(project: Project, plan: LockPlan, additions: Sequence[Addition], work: Path) -> tuple[LockPlan, Lock]:
    def unless_blamed(ends: Ends) -> Attempt | None:
        """Fall back, unless an addition is in the way. That is worth no other flavor, and no torch of another time."""
        last = verdict(ends[-1])
        is_blamed = isinstance(last, Conflict) and not solved(ends) and _named_in(last.error, of_no_torch)
        return torch_with_companion(ends) if is_blamed else fall_back(ends)

    of_no_torch = [each for each in additions if each.name not in CORE]
    with ExitStack() as relays:
        ends, solver = search_for_lock(project, following_preferences(plan), work, relays, unless_blamed, additions)
        if isinstance(last := verdict(ends[-1]), Conflict) and last.kind is Kind.BROKEN:
            raise last.error
        if additions and not solved(ends):
            raise last.error if isinstance(last, Conflict) else failures(ends)[0][1].error
        report.silent_sources(project, ends)
        if not solved(ends):
            raise _cause(project, ends, work)
        step, solution = solved(ends)[-1]
        lock, done = _lock(project, solver, step, solution), step.attempt.plan
        for error in fidelity.violations(solver.spec, lock, solver.others.has_a_file_of):
            raise error
        solver.others.refuse_doubtful(fidelity.from_pypi(lock))
        if lock.sources:
            builds = solve_builds(project, lock, done.previous, work, solver.spec.of_kind("index", "links"))
            lock = store.with_fields(lock, builds=builds)
        report.decisions(project, solver, ends, lock)
    return done, lock


def _named_in(error: KilnError, additions: Sequence[Addition]) -> list[Addition]:
    words = {canonicalize_name(word.rstrip(".")) for word in re.findall(r"[\w.-]+", f"{error.message} {error.detail}")}
    return [each for each in additions if {canonicalize_name(each.name), pypi_name(each.name)} & words]


def _cause(project: Project, ends: Ends, work: Path) -> KilnError:
    """Return the error of a failed search. The conflict with the fewest preferences is the user's own."""
    conflicts = [(attempt, conflict) for attempt, conflict in failures(ends) if conflict.kind is not Kind.NO_SOURCE]
    if not conflicts:
        return failures(ends)[0][1].error
    own = (each for each in conflicts if each[0].plan.flavor == conflicts[0][0].plan.flavor)
    return with_remedy(project, *min(own, key=lambda each: len(each[0].spec.torch + each[0].spec.python)), work)


def _lock(project: Project, solver: Solver, step: Step[Attempt], solution: Solution) -> Lock:
    plan, partition, selection = step.attempt.plan, step.attempt.partition, step.attempt.selection
    assert partition
    assert selection
    old, kept = (lock.record if lock else None for lock in (plan.existing, plan.previous))
    conda, conda_inputs = {package.name: package.version for package in solution.conda}, solver.conda.inputs(partition)
    # Only what a lock uses is written, so that every release that knows as much can read it.
    is_default = project.platform == DEFAULT_PLATFORM
    layout: dict[str, object] = {"format": 1} if is_default else {"format": 2, "platform": project.platform.name}
    asked = {*partition.requested, *(package.name for package in solution.pip if package.url)}
    inferred = _inferred(plan, partition)
    optional = {
        "inferred": tuple(sorted(inferred)),
        "prebuilt": {each.name: each.setting for each in partition.prebuilt if each.setting},
        "further_inputs": solver.spec.further_digest,
        "variables": solver.spec.variables,
        "base": old and old.base,
    }
    layout |= {name: value for name, value in optional.items() if value}
    layout |= {} if project.settings.infer else {"infer": False}
    layout |= {"format": 3} if layout.keys() & {"base", "variables"} else {}
    record = LockRecord(
        flavor=plan.flavor.name,
        variant=partition.choice.torch.variant.name,
        source=selection.source,
        python=conda["python"],
        torch={name: found for name in CORE if (found := solution.wheels.get(name) or conda.get(CONDA_NAMES[name]))},
        spec=plan.choice,
        as_of=plan.as_of,
        glibc=project.settings.glibc,
        inputs=plan.inputs,
        conda_inputs=conda_inputs,
        requested=tuple(sorted(asked - inferred)),
        bases=kept.bases if kept else {},
        pip=solution.pip,
        as_of_is_preferred=plan.as_of_is_preferred,
        automatic=plan.automatic.number if plan.automatic else kept.automatic if kept else 0,
        wider_inputs=solver.spec.wider_digest,
        nvcc=project.settings.nvcc,
        needs=solver.pip.dependencies(solution),
        gpu_arch=old.gpu_arch if old and old.flavor == plan.flavor.name else (),
    ).model_copy(update=layout)
    return store.seal(store.render_lock(record, solver.conda.locks[conda_inputs], project.label(plan.folder)))


def _inferred(plan: LockPlan, partition: Partition) -> set[str]:
    """Return the packages that were asked for only on account of an addition."""
    assert plan.spec
    declared = {item.name for item in plan.spec.pip} | {item.name for item in plan.spec.conda}
    declared |= {pin.name for pin in plan.spec.torch if pin.requested}
    added = {name for each in partition.spec.additions for name in (each.name, pypi_name(each.name))}
    return (added & {*partition.requested, *(each.name for each in partition.libraries)}) - declared
