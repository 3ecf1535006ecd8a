"""Solving both sides together, around one torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice

from packaging.version import Version

from torchkiln.catalog.flavors import COMPANIONS, CORE, TRITONS, Variant, companion_range, release_day
from torchkiln.catalog.target import Target
from torchkiln.conda.channels import Channels
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.lock.model import Lock, PipPackage
from torchkiln.lock.solve.conda_solver import CondaSolver
from torchkiln.lock.solve.local_index import Stub, write_stub
from torchkiln.lock.solve.partition import PackagePartition
from torchkiln.lock.solve.pip_solver import PipProblem, PipSolver
from torchkiln.lock.solve.provided import Provided, provided_by
from torchkiln.lock.solve.undeclared import limit_on_numpy, limits_in_extras
from torchkiln.lock.torch.candidates import Candidate, CandidateSet
from torchkiln.lock.torch.sources import family_links
from torchkiln.net.index import Link
from torchkiln.project.model import Project
from torchkiln.spec.model import Note, Spec, summarize
from torchkiln.spec.pairings import limit_for
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.spec.rules import PAIRINGS
from torchkiln.system.errors import KilnError, Unsatisfiable
from torchkiln.system.tasks import head_start

_MOST_ROUNDS = 12
_MOST_ALTERNATIVES = 6


@dataclass(frozen=True)
class Solution:
    choice: CandidateSet
    partition: PackagePartition
    conda_inputs: str
    pip: tuple[PipPackage, ...]
    needs: dict[str, tuple[str, ...]]
    """This says what each pip package depends on."""


@dataclass
class Solver:
    project: Project
    spec: Spec
    source: str
    channels: Channels
    pip: PipSolver
    previous: Lock | None
    _hashed: dict[str, Link] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._family_links = cache(lambda variant: family_links(self.project, variant))
        self.conda = CondaSolver(
            self.project, self.spec, self.channels, self.previous, self.pip.cutoff, self.pip.upgraded
        )

    def solve(self, choices: Sequence[CandidateSet], *, thorough: bool = True) -> Solution:
        """Return the solution for the best choice that has one. If none has, the best one's failure is the cause."""
        if not thorough:
            return self._attempt(choices[0])
        try:
            return self._prefer_wheels(self._attempt(choices[0]), choices)
        except Unsatisfiable:
            for _, choice in zip(range(_MOST_ALTERNATIVES), self._alternatives(choices), strict=False):
                with suppress(Unsatisfiable):
                    return self._prefer_wheels(self._attempt(choice), choices)
            raise

    def _alternatives(self, choices: Sequence[CandidateSet]) -> Iterator[CandidateSet]:
        """Yield for each variant and Python the newest torch that the pip packages can live with."""
        groups: dict[tuple[Variant, str], list[CandidateSet]] = {}
        for choice in choices:
            groups.setdefault((choice.torch.variant, choice.python), []).append(choice)
        for group in groups.values():
            while group:
                try:
                    partition = PackagePartition(self.spec, group[0], self.channels)
                    found = self.pip.solve(self._problem(group, partition, {}))
                except Unsatisfiable:
                    break
                torch = next((Version(p.version) for p in found if p.name == "torch"), group[0].torch.version)
                chosen = next(choice for choice in group if choice.torch.version == torch)
                if chosen is not choices[0]:
                    yield chosen
                    break
                # The pip side was not the trouble, so an older torch may help only if conda supplies it.
                group = group[1:] if partition.conda_owns_torch else []

    def _prefer_wheels(self, solution: Solution, choices: Sequence[CandidateSet]) -> Solution:
        """Step back to an older Python if that spares compiling what has wheels there."""
        torch = solution.choice.torch
        older = [p for p in choices if Version(p.python) < Version(torch.python)]
        older.sort(key=lambda p: (p.torch.version != torch.version, -Version(p.python).minor))
        compiled = {}
        for package in (package for package in solution.pip if older and package.from_source and not package.url):
            files = self.pip.others.files_of(package.name)
            wheels = [link.filename for link in files if wheel_identity(link.url) == (package.name, package.version)]
            if any(self._target(choice).best_wheel(wheels) for choice in older):
                compiled[f"{package.name} {package.version}"] = wheels
        fitting = (choice for choice in older if all(map(self._target(choice).best_wheel, compiled.values())))
        for choice in islice(fitting, 3) if compiled else ():
            with suppress(Unsatisfiable):
                better = self._attempt(choice)
                why = f"Python {torch.python} has no wheel of {', '.join(compiled)}"
                better.partition.notes.append(Note("added", f"python={choice.python}", why))
                return better
        return solution

    def _attempt(self, choice: CandidateSet) -> Solution:
        """While conda-lock works, the rest is solved around its expected answer. If that is wrong, it is done again."""
        partition, cutoff = PackagePartition(self.spec, choice, self.channels), self.pip.cutoff
        self._hash_missing(choice, partition)
        cutoff.follow_torch(release_day(choice.torch.release))
        inputs = self.conda.inputs(choice, partition)
        if inputs in self.conda.locks:
            return self._settle(choice, partition, {})
        problem, dates = self.conda.problem(choice, partition), (dict(cutoff.moved), cutoff.is_lifted)
        if problem.expected and all(package.sha256 for package in problem.expected):
            try:
                with head_start(lambda: self.conda.locks.update({inputs: problem.solve()})):
                    solution = self._settle(choice, partition, {inputs: problem.expected})
            except KilnError:
                if problem.was_expected(self.conda.locks.get(inputs)):
                    raise
            else:
                if problem.was_expected(self.conda.locks.get(inputs)):
                    return solution
        cutoff.moved, cutoff.is_lifted = dates
        return self._settle(choice, PackagePartition(self.spec, choice, self.channels), {})

    def _settle(
        self, choice: CandidateSet, partition: PackagePartition, expected: Mapping[str, tuple[CondaPackage, ...]]
    ) -> Solution:
        """Solve the two sides in turns, until neither asks for a change in the other."""
        pip_has = partial(self.pip.others.has_wheel, self._target(choice))
        for _ in range(_MOST_ROUNDS):
            try:
                inputs = self.conda.inputs(choice, partition)
                locked = expected.get(inputs) or self.conda.solve(choice, partition)
                partition.python = next(package.version for package in locked if package.name == "python")
                if partition.move_torch_dependents_to_pip(locked):
                    continue
                provided = provided_by(self.project, locked) if partition.pip_items() or partition.constraints else {}
                if partition.apply_constraints(locked, provided):
                    continue
            except Unsatisfiable as error:
                if partition.relax_conda_pins(pip_has):
                    continue
                raise _with_lines(error, partition) from error
            try:
                pip = self._solve_pip(choice, partition, provided) if partition.pip_items() else ()
            except Unsatisfiable:
                # If this fails too, conda is not to blame, and its message is the true cause.
                torch_only = {name: each for name, each in provided.items() if name in CORE}
                try:
                    unhindered = self.pip.solve(self._problem([choice], partition, torch_only))
                except Unsatisfiable as error:
                    if partition.drop_pins_against_torch(error.detail):
                        continue
                    raise _explained(error, choice, partition) from error
                if partition.cap_conda_at_pip_versions(unhindered, provided) or partition.relax_conda_pins(pip_has):
                    continue
                raise
            pip = partition.with_one_opencv(pip)
            wheels = {package.name: package.version for package in pip}
            versions = {package.name: package.version for package in locked} | wheels
            if not (
                partition.move_companions_to_conda(wheels)
                | partition.add_libraries(wheels, versions)
                | partition.add_known_constraints(versions)
                | partition.add_limits(limit_on_numpy(self.pip, pip, versions))
            ) and not self._obey_extras(choice, partition, provided, pip):
                why = f"it is built for torch {choice.torch.release} and this flavor"
                partition.notes += [Note("chose", f"{n} {wheels[n]}", why) for n in PAIRINGS if n in wheels]
                return Solution(choice, partition, inputs, pip, self.pip.dependencies(pip))
        raise Unsatisfiable("the conda and pip sides do not settle", "move the conda packages under `pip:`")

    def _obey_extras(
        self,
        choice: CandidateSet,
        partition: PackagePartition,
        provided: dict[str, Provided],
        pip: Sequence[PipPackage],
    ) -> bool:
        """Another tool's lock and an old lock of ours have been in use, so only new packages are doubted."""
        known = {(each.name, each.version) for each in self.spec.locked}
        known |= {(package.name, package.version) for package in self.pip.previous}
        new = [package for package in pip if (package.name, package.version) not in known]
        problem = self._problem([choice], partition, provided)
        return bool(partition.pip and new) and partition.add_limits(limits_in_extras(self.pip, problem, pip, new))

    def _solve_pip(
        self, choice: CandidateSet, partition: PackagePartition, provided: dict[str, Provided]
    ) -> tuple[PipPackage, ...]:
        """Triton is published under several names that install one folder, so torch's own stands in for the others."""
        problem = self._problem([choice], partition, provided)
        solved = self.pip.solve(problem)
        tritons = [package for package in solved if package.name in TRITONS]
        if len(tritons) < 2:
            return solved
        on_rocm = bool(choice.torch.variant.rocm)
        own, *others = sorted(tritons, key=lambda p: (("rocm" in p.name) != on_rocm, p.name != "triton"))
        partition.notes += [Note("dropped", p.name, f"torch's own {own.name} takes its place") for p in others]
        stubs = [Stub(package.name, Version(own.version).public) for package in others]
        return self.pip.solve(replace(problem, stubs=[*problem.stubs, *stubs]))

    def _problem(
        self, choices: Sequence[CandidateSet], partition: PackagePartition, provided: dict[str, Provided]
    ) -> PipProblem:
        """Return the pip side, with torch and its companions limited to these choices."""
        candidates = list(dict.fromkeys(candidate for choice in choices for candidate in choice.candidates))
        constraints = [f"{item.name}{item.specifier}" for item in partition.constraints]
        pages = dict(self._family_links(choices[0].torch.variant)) if self.source == "pytorch" else {}
        for name in CORE:
            pages[name] = [self._link(candidate) for candidate in candidates if candidate.name == name]
            if not pages[name] and name in COMPANIONS:
                # With an empty page uv would go on to PyPI, whose build is of another release or variant.
                constraints.append(f"{name}=={_first_version(name, choices[0])}+{choices[0].torch.variant.name}")
        if len(choices) == 1:
            torch = choices[0].torch
            for name in PAIRINGS.keys() - provided.keys() - {item.name for item in partition.pip if item.url}:
                constraints.append(name + limit_for(name, torch.release, torch.variant, from_pypi=name not in pages))
        stubs = [each.stub for each in provided.values()]
        return PipProblem(
            self._target(choices[0]), partition.python, partition.pip_items(), constraints, self.source, pages, stubs
        )

    def _link(self, candidate: Candidate) -> Link:
        if candidate.link:
            # The candidates have been filtered already, by date and for withdrawn releases.
            return replace(self._hashed.get(candidate.link.filename, candidate.link), yanked=False, uploaded=None)
        return write_stub(self.pip.work / "conda", Stub(candidate.name, str(candidate.version)))

    def _hash_missing(self, choice: CandidateSet, partition: PackagePartition) -> None:
        """PyTorch's index leaves some hashes out. Download those files once, into the cache that builds use."""
        known = {package.filename: package.sha256 for package in self.pip.previous}
        for link in (candidate.link for candidate in choice.candidates if candidate.name in partition.family):
            if link and not link.sha256 and link.filename not in self._hashed:
                path = self.pip.relay.download(link, known.get(link.filename, ""))
                self._hashed[link.filename] = Link(link.filename, path.as_uri(), path.parent.name)

    def _target(self, choice: CandidateSet) -> Target:
        return Target(self.project.platform, choice.python, self.project.settings.glibc)


def _first_version(name: str, choice: CandidateSet) -> str:
    """Return the version that the missing companion would have, for uv to name in its message."""
    return min(re.findall(r"\d+(?:\.\d+)+", str(companion_range(name, choice.torch.release))), default="0")


def _explained(error: Unsatisfiable, choice: CandidateSet, partition: PackagePartition) -> Unsatisfiable:
    """Add what was tried to an error. uv saw only one torch, and lines that the file has on the conda side."""
    moved = summarize(note for note in partition.notes if note.action == "moved")
    lines = [error.message, f"tried with torch {choice.torch.version} on Python {choice.python}", *moved]
    lines += [
        f"{o.name} {o.version} was withdrawn by its makers" for o in choice.candidates if o.link and o.link.yanked
    ]
    return Unsatisfiable("\n".join(lines), error.hint, error.detail)


def _with_lines(error: Unsatisfiable, partition: PackagePartition) -> Unsatisfiable:
    words = set(re.findall(r"[a-z_][\w.+]*(?:-[a-z][\w.+]*)*", error.detail))
    named = [f"{item} ({item.origin})" for item in partition.conda if item.name in words]
    return Unsatisfiable(error.message + (f": {', '.join(named[:6])}" if named else ""), error.hint, error.detail)
