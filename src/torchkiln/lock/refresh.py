"""Making a new lock for a plan."""

from collections.abc import Sequence
from pathlib import Path

from torchkiln.conda.install import limit_threads
from torchkiln.conda.lockfile import parse_conda_lock
from torchkiln.errors import Unsatisfiable
from torchkiln.flavors import CONDA_NAMES, CORE
from torchkiln.lock import store
from torchkiln.lock.channels import Channels
from torchkiln.lock.model import CONDA_FILE, Lock, LockRecord
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.solve import glibc
from torchkiln.lock.solve.index_relay import relaying
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.lock.solve.pip_solver import PipSolver
from torchkiln.lock.solve.solver import Solution, Solver
from torchkiln.lock.torch import advice
from torchkiln.lock.torch.selection import select_source
from torchkiln.lock.torch.sources import TITLES
from torchkiln.net.urls import redact
from torchkiln.project import Project
from torchkiln.spec.model import Spec, summarize
from torchkiln.spec.rewrite import drop_site_tags
from torchkiln.text import brief


def new_lock(project: Project, plan: LockPlan, spec: Spec, work: Path) -> Lock:
    reporter, flavor = project.reporter, plan.flavor
    limit_threads(project.jobs)
    names = [item.name for item in spec.pip if item.name and not item.url]
    others = OtherIndexes(project, spec.of_kind("index", "links"), [*names, *CORE])
    spec = drop_site_tags(spec, others.lists_version)
    for line in summarize(spec.notes):
        reporter.note(line)
    previous = plan.existing if plan.keep_versions else None
    channels = Channels(project, spec.of_kind("channel"), work)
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
    with relaying(project, others.for_relay) as relay:
        pip = PipSolver(project, work.resolve(), others, relay, plan.as_of, previous.record.pip if previous else ())
        try:
            solution = Solver(project, spec, selection.source, channels, pip, previous).solve(choices)
        except Unsatisfiable as error:
            for problem in selection.silent:
                reporter.warn(f"{problem}; so torch was sought on {TITLES[selection.source]}")
            glibc.blame_glibc(project, others, spec, {choice.python for choice in choices}, error)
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
    lock = store.seal(store.render_lock(record, solution.conda_text, project.label(plan.folder)))
    _report(project, solution, others, names)
    for problem in selection.silent:
        reporter.warn(f"{problem}; took torch {record.torch['torch']} from {TITLES[selection.source]} instead")
    return lock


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
    public = [package.name for package in solution.pip if package.index == "pypi" and package.name in names]
    for index in (index for index, hides_absence in others.general.items() if hides_absence and public):
        reporter.warn(
            f"{redact(index.url)} ({index.origin}) answers 403 even for a name that does not exist, so a refusal "
            f"cannot be told from absence; check that these are meant to come from PyPI: {brief(public, 20)}"
        )
