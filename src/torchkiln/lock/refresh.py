"""Making a new lock for a plan."""

from contextlib import ExitStack
from pathlib import Path

from torchkiln.catalog.flavors import CONDA_NAMES, CORE
from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.conda.install import limit_threads
from torchkiln.lock import fidelity, report, store
from torchkiln.lock.attempt import Attempt, Solution, Step, verdict
from torchkiln.lock.conflict import Conflict, Kind
from torchkiln.lock.fallbacks import Ends, failures, fall_back, following_preferences, solved
from torchkiln.lock.model import Lock, LockRecord
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.remedy import with_remedy
from torchkiln.lock.solve.solver import Solver, search_for_lock
from torchkiln.project.model import Project
from torchkiln.system.errors import KilnError


def new_lock(project: Project, plan: LockPlan, work: Path) -> tuple[LockPlan, Lock]:
    """Return a new lock with the plan that was carried out, which under `auto` may be another flavor's."""
    limit_threads(project.jobs)
    with ExitStack() as relays:
        ends, solver = search_for_lock(project, following_preferences(plan), work, relays, fall_back)
        if isinstance(last := verdict(ends[-1]), Conflict) and last.kind is Kind.BROKEN:
            raise last.error
        report.silent_sources(project, ends)
        if not solved(ends):
            raise _cause(project, ends, work)
        step, solution = solved(ends)[-1]
        lock = _lock(project, solver, step, solution)
        for error in fidelity.violations(solver.spec, lock, solver.others.has_a_file_of):
            raise error
        solver.others.refuse_doubtful(fidelity.from_pypi(lock))
        report.decisions(project, solver, ends, lock)
    return step.attempt.plan, lock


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
    optional = {
        "further_inputs": solver.spec.further_digest,
        "variables": solver.spec.variables,
        "base": old and old.base,
    }
    layout |= {name: value for name, value in optional.items() if value}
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
        requested=tuple(sorted({*partition.requested, *(package.name for package in solution.pip if package.url)})),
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
