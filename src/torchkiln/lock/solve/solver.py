"""Running one attempt: conda-lock for the conda side, and uv for the pip side around it."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from torchkiln.catalog.flavors import COMPANIONS, CORE, TRITONS, Variant, companion_range, release_date
from torchkiln.catalog.target import Target
from torchkiln.conda.channels import Channels
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.lock.attempt import Attempt, Goal, Outcome, PipProblem, Solution, Step
from torchkiln.lock.conflict import CondaConflict, Conflict, Kind
from torchkiln.lock.repairs import REPAIRS
from torchkiln.lock.search import search
from torchkiln.lock.solve import cuda_tools, diagnosis, undeclared
from torchkiln.lock.solve.conda_conflicts import broken_limits_in, second_torch_in
from torchkiln.lock.solve.conda_problem import are_the_same
from torchkiln.lock.solve.conda_solver import CondaSolver
from torchkiln.lock.solve.index_relay import relaying
from torchkiln.lock.solve.local_index import Stub, write_stub
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.lock.solve.package_rules import (
    with_one_opencv,
)
from torchkiln.lock.solve.partition import Partition
from torchkiln.lock.solve.pip_solver import PipSolver
from torchkiln.lock.solve.placement import first_partition
from torchkiln.lock.solve.prebuilt import PrebuiltFinder
from torchkiln.lock.solve.provided import Provided, provided_by
from torchkiln.lock.solve.working_copies import working_copy_stubs
from torchkiln.lock.torch.candidates import Candidate, CandidateSet
from torchkiln.lock.torch.family import lacking_wheels, with_release_dates
from torchkiln.lock.torch.selection import Selection, select_source
from torchkiln.lock.torch.sources import family_links
from torchkiln.net.index import Link
from torchkiln.project.model import Project
from torchkiln.spec.inferred.additions import with_additions
from torchkiln.spec.model import Addition, CondaItem, summarize
from torchkiln.spec.pairings import limit_for
from torchkiln.spec.rewrite import drop_site_tags
from torchkiln.spec.rules import PAIRINGS
from torchkiln.system.errors import Unavailable, Unsatisfiable
from torchkiln.system.tasks import head_start, in_parallel


def search_for_lock(
    project: Project,
    first: Attempt,
    work: Path,
    relays: ExitStack,
    fall_back: Callable[[Sequence[Step[Attempt]]], Attempt | None] = lambda ends: None,
    additions: Sequence[Addition] = (),
) -> tuple[list[Step[Attempt]], "Solver"]:
    """Search with the real solvers. Return the ends, and the solver of the last flavor and spec that were tried."""
    solvers: list[Solver] = []

    def run(attempt: Attempt) -> Step[Attempt]:
        if not attempt.selection:
            solvers.append(Solver(project, attempt, work, relays, additions))
        return solvers[-1].run(attempt)

    return search(first, run, REPAIRS, fall_back), solvers[-1]


class Solver:
    """Runs the attempts for one flavor and one spec, and keeps what it has fetched for the next of them."""

    def __init__(
        self, project: Project, first: Attempt, work: Path, relays: ExitStack, additions: Sequence[Addition]
    ) -> None:
        plan, spec = first.plan, with_additions(first.spec, additions, first.plan.flavor)
        names = [item.name for item in spec.pip if item.name and not item.url]
        indexes = spec.of_kind("index", "links")
        self.project, self.others = project, OtherIndexes(project, indexes, [*names, *CORE], spec.without_pypi)
        spec = drop_site_tags(spec, self.others.lists_version)
        nvcc = [CondaItem("cuda-nvcc", "", cuda_tools.SETTING)] if project.settings.nvcc else []
        locked = [each for each in spec.locked if each.name not in plan.upgraded]
        self.spec = replace(spec, cuda_tools=spec.cuda_tools + nvcc, locked=locked)
        for line in summarize(spec.notes):
            project.reporter.note(line)
        self.channels = Channels(project, spec.of_kind("channel"), work)
        self.conda = CondaSolver(project, self.spec, self.channels, plan.previous, first.cutoff, plan.upgraded)
        relay = relays.enter_context(relaying(project, self.others.for_relay))
        self.pip = PipSolver(project, work.resolve(), self.others, relay, locked, plan.upgraded, self.spec)
        self._working_copies = working_copy_stubs(project, self.spec)
        self._kept = [p for p in plan.previous.record.pip if p.name not in plan.upgraded] if plan.previous else []
        self._family_links = cache(partial(family_links, project))
        self._prebuilt = PrebuiltFinder(project, plan.previous)
        self._hashed: dict[str, Link] = {}

    def run(self, attempt: Attempt) -> Step[Attempt]:
        """Fill in what the attempt leaves open, and solve it."""
        try:
            selection = attempt.selection or self._select_source(attempt)
        except (Unavailable, Unsatisfiable) as error:
            return Step(attempt, Conflict(Kind.NO_SOURCE, error))
        attempt = replace(attempt, selection=selection, choices=attempt.choices or (selection.choices[0],))
        choice = attempt.choices[0]
        try:
            pip_has = partial(self.others.has_wheel, self._target(choice))
            partition = attempt.partition or first_partition(
                self.spec, choice, self.channels, pip_has, self.others.lists
            )
        except Unsatisfiable as error:
            return Step(attempt, Conflict(Kind.REFUSED, error))
        if attempt.goal is Goal.ANY_TORCH:
            return Step(attempt, self.pip.solve(self._problem(attempt, partition, {})))
        if not attempt.partition:
            self._hash_missing(partition)
            cutoff = attempt.cutoff.following_torch(release_date(choice.torch.release))
            attempt = replace(attempt, partition=partition, cutoff=cutoff, proven_cutoff=cutoff)
        step = self._solve_both_sides(attempt, partition)
        if isinstance(step.outcome, Conflict) and (attempt.goal is Goal.PIP_ALONE or step.outcome.kind is Kind.CONDA):
            pythons = {each.python for each in selection.choices}
            return Step(step.attempt, diagnosis.explained(self.project, self.others, partition, pythons, step.outcome))
        return step

    def _select_source(self, attempt: Attempt) -> Selection:
        """Find torch's source. Meanwhile, do the waiting with which each of the two solvers would start."""
        with ExitStack() as meanwhile:
            if self.spec.conda or not attempt.plan.previous:
                meanwhile.enter_context(head_start(self.channels.open_recent_lists))
            if self.spec.pip:
                meanwhile.enter_context(head_start(lambda: self.others.is_relayed))  # it probes the mirror once
            return select_source(self.project, self.spec, attempt.plan, self.channels)

    def _solve_both_sides(self, attempt: Attempt, partition: Partition) -> Step[Attempt]:
        """Solve the pip side around conda-lock's expected answer while it works, and again if it answers otherwise."""
        with self.conda.head_start(partition) as expected:
            early = self._solve_around(attempt, partition, expected) if expected else None
        try:
            locked = self.conda.solve(partition)
        except CondaConflict as error:
            return Step(attempt, error.conflict)
        return early if early and are_the_same(expected, locked) else self._solve_around(attempt, partition, locked)

    def _solve_around(self, attempt: Attempt, partition: Partition, conda: Sequence[CondaPackage]) -> Step[Attempt]:
        partition = replace(partition, python=next(each.version for each in conda if each.name == "python"))
        attempt = replace(attempt, partition=partition)
        if conflict := second_torch_in(partition, conda):  # which is known before anything is downloaded
            return Step(attempt, conflict)
        provided = provided_by(self.project, conda) if partition.pip_items() or partition.constraints else {}
        if conflict := broken_limits_in(partition, conda, provided):
            return Step(attempt, conflict)
        problem = self._problem(attempt, partition, provided)
        if attempt.goal is Goal.EXTRAS and isinstance(attempt.prompted_by, Solution):
            # Most often that solution stands, and its lock then needs the dependencies.
            with head_start(partial(self.pip.dependencies, attempt.prompted_by)):
                return Step(attempt, undeclared.solve_with_extras(self.pip, problem, attempt.prompted_by))
        outcome: Outcome = self.pip.solve(problem)
        if isinstance(outcome, Solution):
            outcome = replace(outcome, conda=conda, provided=provided)
        if isinstance(outcome, Conflict) or attempt.goal is not Goal.LOCK:
            return Step(attempt, outcome)
        partition, pip = with_one_opencv(partition, outcome.pip)
        outcome = replace(
            outcome, pip=pip, files={p.name: outcome.files[p.name] for p in pip if p.name in outcome.files}
        )
        unproven = undeclared.unproven(pip, [*self.spec.locked, *self._kept]) if partition.pip else []
        limits = undeclared.limit_on_numpy(self.pip, outcome)
        prebuilt = self._prebuilt.builds_for(partition, pip, problem.target)
        outcome = replace(outcome, unproven=unproven, limits=limits, prebuilt=prebuilt)
        return Step(replace(attempt, partition=partition), outcome)

    def _problem(self, attempt: Attempt, partition: Partition, provided: Mapping[str, Provided]) -> PipProblem:
        """Return the pip side, with torch and its companions limited to the attempt's choices."""
        assert attempt.selection
        choices, source, torch = attempt.choices, attempt.selection.source, attempt.choices[0].torch
        stubs = [each.stub for each in provided.values()] + list(partition.tritons)
        named = {*CORE, *(item.name for item in partition.pip), *(stub.name for stub in stubs)}
        stubs += [stub for stub in self._working_copies if stub.name not in named]
        if attempt.goal is Goal.PIP_ALONE:
            stubs = [stub for stub in stubs if stub.name in CORE]
        candidates = list(dict.fromkeys(candidate for choice in choices for candidate in choice.candidates))
        constraints = [f"{item.name}{item.specifier}" for item in partition.constraints]
        pages, borrowed = self._family_pages(torch) if source == "pytorch" else ({}, set())
        for name in CORE:
            pages[name] = [self._link(candidate) for candidate in candidates if candidate.name == name]
            if not pages[name] and name in COMPANIONS:
                # With an empty page uv would go on to PyPI, whose build is of another release or variant.
                constraints.append(f"{name}=={_first_version(name, choices[0])}+{torch.variant.name}")
        settled = {stub.name for stub in stubs} | {item.name for item in partition.pip if item.url}
        for name in PAIRINGS.keys() - settled if len(choices) == 1 else ():
            constraints.append(name + limit_for(name, torch.release, torch.variant, from_pypi=name not in pages))
        target, items = self._target(choices[0]), partition.pip_items()
        return PipProblem(
            target, partition.python, attempt.cutoff, items, constraints, source, pages, stubs, self._kept, borrowed
        )

    def _family_pages(self, torch: Candidate) -> tuple[dict[str, list[Link]], set[str]]:
        """Return the files of Triton and the extensions, and the names of those that PyTorch's index lacks."""
        listed, pages, borrowed = self._family_links(torch.variant), {}, set()
        asking = [partial(self._on_pypi, name, torch.variant) for name in listed]
        for (name, page), on_pypi in zip(listed.items(), in_parallel(asking, 8), strict=True):
            lacking = lacking_wheels(name, page, on_pypi, torch.release, torch.variant)
            pages[name] = with_release_dates(name, page, on_pypi, torch.variant) + lacking
            borrowed |= {link.filename for link in lacking}
        return pages, borrowed

    def _on_pypi(self, name: str, variant: Variant) -> list[Link]:
        is_pinned_by_torch = name in TRITONS and variant.vendor != "cpu"
        return [] if is_pinned_by_torch else list(self.others.files_of(name))

    def _link(self, candidate: Candidate) -> Link:
        if candidate.link:
            # The candidates have been filtered already, by date and for withdrawn releases.
            return replace(self._hashed.get(candidate.link.filename, candidate.link), yanked=False, uploaded=None)
        return write_stub(self.pip.work / "conda", Stub(candidate.name, str(candidate.version)))

    def _hash_missing(self, partition: Partition) -> None:
        """Download each file for which PyTorch's index gives no hash, once and into the cache that builds use."""
        known = {package.filename: package.sha256 for package in self._kept}
        for link in (each.link for each in partition.choice.candidates if each.name in partition.family):
            if link and not link.sha256 and link.filename not in self._hashed:
                path = self.pip.relay.download(link, known.get(link.filename, ""))
                self._hashed[link.filename] = Link(link.filename, path.as_uri(), path.parent.name)

    def _target(self, choice: CandidateSet) -> Target:
        return Target(self.project.platform, choice.python, self.project.settings.glibc)


def _first_version(name: str, choice: CandidateSet) -> str:
    """Return the version that the missing companion would have, for uv to name in its message."""
    return min(re.findall(r"\d+(?:\.\d+)+", str(companion_range(name, choice.torch.release))), default="0")
