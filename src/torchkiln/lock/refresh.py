"""Making a new lock for a plan."""

from torchkiln.conda.install import limit_threads
from torchkiln.conda.lockfile import parse_conda_lock
from torchkiln.errors import Unsatisfiable
from torchkiln.flavors import CONDA_NAMES, CORE
from torchkiln.lock import store
from torchkiln.lock.channels import Channels
from torchkiln.lock.model import CONDA_FILE, Lock, LockRecord
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.lock.solve.pip_solver import PipSolver
from torchkiln.lock.solve.solver import Solver
from torchkiln.lock.torch import advice
from torchkiln.lock.torch.selection import select_source
from torchkiln.lock.torch.sources import TITLES
from torchkiln.project import Project
from torchkiln.spec.model import Spec, summarize


def new_lock(project: Project, plan: LockPlan, spec: Spec) -> Lock:
    reporter, flavor = project.reporter, plan.flavor
    limit_threads(project.jobs)
    for line in summarize(spec.notes):
        reporter.note(line)
    previous = plan.existing if plan.keep_versions else None
    channels = Channels(project, spec.of_kind("channel"))
    selection = select_source(project, spec, flavor, plan.source, channels, plan.as_of)
    for line in advice.overridden(spec, flavor):
        reporter.note(f"{line}; --flavor {flavor.name} overrides it")
    choices = selection.choices
    if previous:
        old = previous.record
        torch, python = old.torch["torch"].partition("+")[0], old.python.rpartition(".")[0]
        choices.sort(
            key=lambda p: (
                p.torch.variant.name != old.variant,
                str(p.torch.release) != torch,
                p.python != python,
            )
        )
    with project.cache.scratch() as work:
        others = OtherIndexes(project, spec.of_kind("index", "links"))
        pip = PipSolver(project, work.resolve(), others, plan.as_of, previous.record.pip if previous else ())
        try:
            solution = Solver(project, spec, selection.source, channels, pip, previous).solve(choices)
        except Unsatisfiable:
            for problem in selection.silent:
                reporter.warn(f"{problem}; so torch was sought on {TITLES[selection.source]}")
            raise

    conda = {package.name: package.version for package in parse_conda_lock(solution.conda_text, CONDA_FILE)}
    wheels = {package.name: package.version for package in solution.pip}
    record = LockRecord(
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
    )
    lock = store.render_lock(record, solution.conda_text, project.label(plan.folder))
    for line in summarize(solution.partition.notes):
        reporter.note(line)
    if built := [f"{package.name} {package.version}" for package in solution.pip if package.from_source]:
        reporter.note(f"to be built from source, after torch is installed: {', '.join(built)}")
    for problem in selection.silent:
        reporter.warn(f"{problem}; took torch {record.torch['torch']} from {TITLES[selection.source]} instead")
    return lock
