"""Carrying out a plan: the lock as it is, or a new one."""

from torchkiln.assets import STARTER
from torchkiln.conda.lockfile import parse_conda_lock
from torchkiln.errors import StaleLock
from torchkiln.files import write_atomic
from torchkiln.flavors import CONDA_NAMES, CORE
from torchkiln.lock import advice, store
from torchkiln.lock.channels import Channels
from torchkiln.lock.model import CONDA_FILE, Lock, LockRecord, changes
from torchkiln.lock.other_indexes import OtherIndexes
from torchkiln.lock.pip_solver import PipSolver
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.select import select_source
from torchkiln.lock.solve import Solver
from torchkiln.lock.sources import TITLES
from torchkiln.project import Project, require_supported_host
from torchkiln.spec.discover import STARTER_SPEC, starter_place
from torchkiln.spec.model import Spec, summarize
from torchkiln.text import brief


def require_fresh(project: Project, plan: LockPlan) -> Lock:
    if plan.reason or not plan.existing:
        name = f" --name {plan.name}" if plan.name != plan.flavor.name else ""
        hint = f"with a network, run: torchkiln lock --flavor {plan.flavor.name}{name}"
        raise StaleLock(f"the lock {project.label(plan.folder)} is not up to date: {plan.reason}", hint)
    return plan.existing


def ensure_lock(project: Project, plan: LockPlan) -> Lock:
    if plan.needs_starter:
        _copy_starter(project)
    if plan.existing and not plan.reason:
        return amend_lock(project, plan, plan.existing, spec=plan.choice)  # another file may hold the same spec
    assert plan.spec
    require_supported_host()
    project.reporter.note(f"locking {plan.name}: {plan.reason}")
    lock = _solve(project, plan, plan.spec)
    _write(project, plan, lock)
    if plan.existing:
        differences = changes(plan.existing.versions, lock.versions)
        project.reporter.note(f"changes: {brief(differences, 40) or 'none'}")
    return lock


def amend_lock(project: Project, plan: LockPlan, lock: Lock, **fields: object) -> Lock:
    """Change what lock.json records beside the packages."""
    if any(getattr(lock.record, name) != value for name, value in fields.items()):
        lock = store.render_lock(lock.record.model_copy(update=fields), lock.texts[CONDA_FILE], lock.label)
        _write(project, plan, lock)
    return lock


def _write(project: Project, plan: LockPlan, lock: Lock) -> None:
    with project.exclusive(plan.folder):
        store.write_lock(plan.folder, lock)


def _copy_starter(project: Project) -> None:
    envs = project.settings.envs_dir
    for folder in sorted(filter(store.has_lock, STARTER.iterdir())):
        if not (envs / folder.name).exists():
            with project.exclusive(envs / folder.name):
                store.write_lock(envs / folder.name, store.read_lock(folder, folder.name))
    write_atomic(starter_place(project), STARTER_SPEC.read_bytes())
    project.reporter.note(
        f"found no spec, so the starter and its locks were copied to {project.label(envs)}/; "
        f"add your packages to {project.label(starter_place(project))}"
    )


def _solve(project: Project, plan: LockPlan, spec: Spec) -> Lock:
    reporter, flavor = project.reporter, plan.flavor
    for line in summarize(spec.notes):
        reporter.note(line)
    previous = plan.existing if plan.keep_versions else None
    channels = Channels(project, spec.of_kind("channel"))
    selection = select_source(project, spec, flavor, plan.source, channels, plan.as_of)
    for line in advice.overridden(spec, flavor):
        reporter.note(f"{line}; --flavor {flavor.name} overrides it")
    picks = selection.picks
    if previous:
        old = previous.record
        torch, python = old.torch["torch"].partition("+")[0], old.python.rpartition(".")[0]
        picks.sort(
            key=lambda p: (
                p.torch.variant.name != old.variant,
                str(p.torch.release) != torch,
                p.python != python,
            )
        )
    with project.scratch() as work:
        others = OtherIndexes(project, spec.of_kind("index", "links"))
        pip = PipSolver(project, work.resolve(), others, plan.as_of, previous.record.pip if previous else ())
        solution = Solver(project, spec, selection.source, channels, pip, previous).solve(picks)

    conda = {package.name: package.version for package in parse_conda_lock(solution.conda_text, CONDA_FILE)}
    wheels = {package.name: package.version for package in solution.pip}
    record = LockRecord(
        flavor=flavor.name,
        variant=solution.pick.torch.variant.name,
        source=selection.source,
        python=conda["python"],
        torch={name: found for name in CORE if (found := wheels.get(name) or conda.get(CONDA_NAMES[name]))},
        spec=plan.choice,
        as_of=plan.as_of,
        glibc=project.settings.glibc,
        inputs=plan.inputs,
        conda_inputs=solution.conda_inputs,
        requested=tuple(sorted({*solution.sides.requested, *(p.name for p in solution.pip if p.url)})),
        bases=previous.record.bases if previous else {},
        pip=solution.pip,
    )
    lock = store.render_lock(record, solution.conda_text, project.label(plan.folder))
    for line in summarize(solution.sides.notes):
        reporter.note(line)
    if built := [f"{package.name} {package.version}" for package in solution.pip if package.from_source]:
        reporter.note(f"to be built from source, after torch is installed: {', '.join(built)}")
    for problem in selection.silent:
        reporter.warn(f"{problem}; took torch {record.torch['torch']} from {TITLES[selection.source]} instead")
    return lock
