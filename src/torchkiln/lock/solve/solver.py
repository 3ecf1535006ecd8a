"""Solving both sides together, around one torch."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial

from packaging.version import Version

from torchkiln.conda.lockfile import CondaPackage, parse_conda_lock
from torchkiln.conda.toolchain import tool
from torchkiln.errors import Unsatisfiable
from torchkiln.files import fingerprint
from torchkiln.flavors import COMPANIONS, CORE, Variant, companion_range
from torchkiln.lock.channels import Channels
from torchkiln.lock.model import CONDA_FILE, Lock, PipPackage
from torchkiln.lock.solve.conda_solver import solve_conda, virtual_packages
from torchkiln.lock.solve.local_index import Stub, write_stub
from torchkiln.lock.solve.partition import Sides
from torchkiln.lock.solve.pip_solver import PipProblem, PipSolver
from torchkiln.lock.solve.provided import Provided, provided_by
from torchkiln.lock.torch.candidates import Offer, Pick
from torchkiln.lock.torch.sources import family_links
from torchkiln.net.downloads import Artifact, fetch
from torchkiln.net.index import Link
from torchkiln.project import Project
from torchkiln.spec.model import Note, Spec, summarize
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.target import Target

_MOST_ROUNDS = 12
_MOST_ALTERNATIVES = 6


@dataclass(frozen=True)
class Solution:
    pick: Pick
    sides: Sides
    conda_text: str
    conda_inputs: str
    pip: tuple[PipPackage, ...]


@dataclass
class Solver:
    project: Project
    spec: Spec
    source: str
    channels: Channels
    pip: PipSolver
    previous: Lock | None
    _conda: dict[str, str] = field(default_factory=dict)
    _hashed: dict[str, Link] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._family_links = cache(lambda variant: family_links(self.project, variant))
        if self.previous:
            self._conda[self.previous.record.conda_inputs] = self.previous.texts[CONDA_FILE]

    def solve(self, picks: Sequence[Pick]) -> Solution:
        """The solution for the best pick that has one. If none has, the best one's failure is the cause."""
        try:
            return self._prefer_wheels(self._attempt(picks[0]), picks)
        except Unsatisfiable:
            for _, pick in zip(range(_MOST_ALTERNATIVES), self._alternatives(picks), strict=False):
                with suppress(Unsatisfiable):
                    return self._prefer_wheels(self._attempt(pick), picks)
            raise

    def _alternatives(self, picks: Sequence[Pick]) -> Iterator[Pick]:
        """For each variant and Python, the newest torch that the pip packages can live with."""
        groups: dict[tuple[Variant, str], list[Pick]] = {}
        for pick in picks:
            groups.setdefault((pick.torch.variant, pick.python), []).append(pick)
        for group in groups.values():
            while group:
                try:
                    sides = Sides(self.spec, group[0], self.channels)
                    found = self.pip.solve(self._problem(group, sides, {}))
                except Unsatisfiable:
                    break
                torch = next((Version(p.version) for p in found if p.name == "torch"), group[0].torch.version)
                chosen = next(pick for pick in group if pick.torch.version == torch)
                if chosen is not picks[0]:
                    yield chosen
                    break
                # The pip side was not the trouble, so an older torch may help only if conda supplies it.
                group = group[1:] if sides.conda_owns_torch else []

    def _prefer_wheels(self, solution: Solution, picks: Sequence[Pick]) -> Solution:
        """Step back to an older Python if that spares compiling what has wheels there."""
        torch = solution.pick.torch
        older = [p for p in picks if p.torch.version == torch.version and Version(p.python) < Version(torch.python)]
        compiled = {}
        for package in (package for package in solution.pip if older and package.from_source and not package.url):
            files = self.pip.others.files_of(package.name)
            wheels = [link.filename for link in files if wheel_identity(link.url) == (package.name, package.version)]
            if any(self._target(pick).best_wheel(wheels) for pick in older):
                compiled[f"{package.name} {package.version}"] = wheels
        for pick in older if compiled else ():
            if all(map(self._target(pick).best_wheel, compiled.values())):
                with suppress(Unsatisfiable):
                    better = self._attempt(pick)
                    why = f"Python {torch.python} has no wheel of {', '.join(compiled)}"
                    better.sides.notes.append(Note("added", f"python={pick.python}", why))
                    return better
        return solution

    def _attempt(self, pick: Pick) -> Solution:
        sides = Sides(self.spec, pick, self.channels)
        self._hash_missing(pick, sides)
        pip_has = partial(self.pip.others.has_wheel, self._target(pick))
        for _ in range(_MOST_ROUNDS):
            try:
                inputs, text, locked = self._solve_conda(pick, sides)
                sides.python = next(package.version for package in locked if package.name == "python")
                if sides.expel_second_torch(locked):
                    continue
                provided = provided_by(self.project, locked) if sides.pip_items() or sides.limits else {}
                if sides.obey_limits(locked, provided):
                    continue
            except Unsatisfiable as error:
                if sides.give_way(pip_has):
                    continue
                raise _with_lines(error, sides) from error
            try:
                pip = self.pip.solve(self._problem([pick], sides, provided)) if sides.pip_items() else ()
            except Unsatisfiable:
                # If this fails too, conda is not to blame, and its message is the true cause.
                torch_only = {name: each for name, each in provided.items() if name in CORE}
                try:
                    unhindered = self.pip.solve(self._problem([pick], sides, torch_only))
                except Unsatisfiable as error:
                    if sides.yield_to_torch(error.detail):
                        continue
                    raise _explained(error, pick, sides) from error
                if sides.follow_pip(unhindered, provided) or sides.give_way(pip_has):
                    continue
                raise
            pip = sides.with_one_opencv(pip)
            wheels = {package.name: package.version for package in pip}
            versions = {package.name: package.version for package in locked} | wheels
            if not (sides.adopt_companions(wheels) | sides.add_libraries(wheels) | sides.add_limits(versions)):
                return Solution(pick, sides, text, inputs, pip)
        raise Unsatisfiable("the conda and pip sides do not settle", "move the conda packages under `pip:`")

    def _solve_conda(self, pick: Pick, sides: Sides) -> tuple[str, str, tuple[CondaPackage, ...]]:
        specs = sides.conda_specs()
        virtual = virtual_packages(self.project.settings.glibc, pick.torch.variant.cuda)
        inputs = fingerprint([specs, virtual, self.channels.stored])
        if inputs not in self._conda:
            nearest = self.channels.nearest(specs, virtual, self.previous.conda) if self.previous else []
            micromamba = tool(self.project, "micromamba")
            self._conda[inputs] = solve_conda(self.project, micromamba, self.channels, nearest or specs, virtual)
        return inputs, self._conda[inputs], parse_conda_lock(self._conda[inputs], "the new conda lock")

    def _problem(self, picks: Sequence[Pick], sides: Sides, provided: dict[str, Provided]) -> PipProblem:
        """The pip side, with torch and its companions limited to these picks."""
        offers = list(dict.fromkeys(offer for pick in picks for offer in pick.offers))
        constraints = [f"{item.name}{item.specifier}" for item in sides.limits]
        pages = dict(self._family_links(picks[0].torch.variant)) if self.source == "pytorch" else {}
        for name in CORE:
            pages[name] = [self._link(offer) for offer in offers if offer.name == name]
            if not pages[name] and name in COMPANIONS:
                # With an empty page uv would go on to PyPI, whose build is of another release or variant.
                constraints.append(f"{name}=={_first_version(name, picks[0])}+{picks[0].torch.variant.name}")
        stubs = [each.stub for each in provided.values()]
        return PipProblem(
            self._target(picks[0]), sides.python, sides.pip_items(), constraints, self.source, pages, stubs
        )

    def _link(self, offer: Offer) -> Link:
        if offer.link:
            return self._hashed.get(offer.link.filename, offer.link)
        return write_stub(self.pip.work / "conda", Stub(offer.name, str(offer.version)))

    def _hash_missing(self, pick: Pick, sides: Sides) -> None:
        """PyTorch's index leaves some hashes out. Download those files once, into the cache that builds use."""
        known = {package.filename: package.sha256 for package in self.pip.previous}
        for link in (offer.link for offer in pick.offers if offer.name in sides.family):
            if link and not link.sha256 and link.filename not in self._hashed:
                artifact = Artifact(link.filename, known.get(link.filename, ""), partial(str, link.url), "the old lock")
                [path] = fetch(self.project, [artifact], f"Downloading {link.filename} to hash it")
                self._hashed[link.filename] = Link(link.filename, path.as_uri(), path.parent.name)

    def _target(self, pick: Pick) -> Target:
        return Target(pick.python, self.project.settings.glibc)


def _first_version(name: str, pick: Pick) -> str:
    """The version that the missing companion would have, for uv to name in its message."""
    return min(re.findall(r"\d+(?:\.\d+)+", str(companion_range(name, pick.torch.release))), default="0")


def _explained(error: Unsatisfiable, pick: Pick, sides: Sides) -> Unsatisfiable:
    """With what was tried: uv saw only one torch, and lines that the file has on the conda side."""
    moved = summarize(note for note in sides.notes if note.action == "moved")
    lines = [error.message, f"tried with torch {pick.torch.version} on Python {pick.python}", *moved]
    lines += [f"{o.name} {o.version} was withdrawn by its makers" for o in pick.offers if o.link and o.link.yanked]
    return Unsatisfiable("\n".join(lines), error.hint, error.detail)


def _with_lines(error: Unsatisfiable, sides: Sides) -> Unsatisfiable:
    words = set(re.findall(r"[a-z_][\w.+]*(?:-[a-z][\w.+]*)*", error.detail))
    named = [f"{item} ({item.origin})" for item in sides.conda if item.name in words]
    return Unsatisfiable(error.message + (f": {', '.join(named[:6])}" if named else ""), error.hint, error.detail)
