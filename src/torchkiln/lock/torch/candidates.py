"""Which of the listed torch builds meet the user's pins, best first."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from packaging.version import Version

from torchkiln.catalog.flavors import COMPANIONS, Flavor, Variant, companion_range
from torchkiln.catalog.target import PYTHONS
from torchkiln.net.index import Link
from torchkiln.spec.conda_syntax import is_within
from torchkiln.spec.model import Pin, Spec, applies


@dataclass(frozen=True)
class Candidate:
    """One build of torch or a companion, for one Python."""

    name: str
    version: Version
    variant: Variant
    python: str
    link: Link | None = None
    """This is the wheel. A conda package has a `build` pattern instead."""
    build: str = ""
    torches: frozenset[str] = frozenset([""])
    """Each build of a conda package takes a torch in one of these ranges."""

    @property
    def release(self) -> Version:
        return Version(self.version.public)

    def accepts(self, torch: "Candidate") -> bool:
        return any(not each or is_within(str(torch.release), each) for each in self.torches)


@dataclass(frozen=True)
class CandidateSet:
    """A torch with the companions that match it, wanted or not: another package may need one."""

    torch: Candidate
    companions: tuple[Candidate, ...]

    @property
    def python(self) -> str:
        return self.torch.python

    @property
    def candidates(self) -> tuple[Candidate, ...]:
        return (self.torch, *self.companions)


def candidate_sets(candidates: Sequence[Candidate], spec: Spec) -> list[CandidateSet]:
    """Return the sets that meet the pins, in the order of the variants, then by newest torch and Python."""
    variants = list(dict.fromkeys(candidate.variant for candidate in candidates))
    shelves: dict[tuple[str, Variant, str], list[Candidate]] = {}
    pythons = [python for python in PYTHONS if all(allows_python(pin, python) for pin in spec.python)]
    for candidate in sorted(candidates, key=lambda candidate: candidate.version, reverse=True):
        if candidate.python in pythons and _allowed(candidate, pins_on(spec, candidate.name, candidate.python)):
            shelves.setdefault((candidate.name, candidate.variant, candidate.python), []).append(candidate)
    found = []
    for torch in (candidate for shelf in shelves.values() for candidate in shelf if candidate.name == "torch"):
        companions = []
        for name in COMPANIONS:
            matching = companion_range(name, torch.release, any_patch=bool(torch.build))
            shelf = shelves.get((name, torch.variant, torch.python), [])
            of_the_series = (each for each in shelf if each.release in matching)
            companions += [each for each in of_the_series if each.accepts(torch)][:1]
        if wanted(spec, torch.python) <= {"torch", *(candidate.name for candidate in companions)}:
            found.append(CandidateSet(torch, tuple(companions)))
    found.sort(key=lambda choice: (choice.torch.version, Version(choice.python)), reverse=True)
    return sorted(found, key=lambda choice: variants.index(choice.torch.variant))


def _allowed(candidate: Candidate, pins: Sequence[Pin]) -> bool:
    # As with pip, a withdrawn release is taken only when it is asked for exactly.
    withdrawn = (
        candidate.link and candidate.link.yanked and not any(f"=={candidate.release}" in pin.ranges for pin in pins)
    )
    return not withdrawn and all(pin.allows(candidate.release) for pin in pins)


def with_allowed_hashes(candidates: Iterable[Candidate], spec: Spec) -> list[Candidate]:
    """Return the builds that the spec's hashes do not rule out. A wheel whose index gives none is checked later."""

    def is_allowed(each: Candidate, pin: Pin) -> bool:
        return bool(each.link and (not each.link.sha256 or f"sha256:{each.link.sha256}" in pin.hashes))

    return [c for c in candidates if all(is_allowed(c, pin) for pin in pins_on(spec, c.name, c.python) if pin.hashes)]


def pins_on(spec: Spec, name: str, python: str) -> list[Pin]:
    return [pin for pin in spec.torch if pin.name == name and applies(pin.marker, python, spec.platform)]


def wanted(spec: Spec, python: str) -> set[str]:
    return {"torch"} | {pin.name for pin in spec.torch if pin.requested and applies(pin.marker, python, spec.platform)}


def allows_python(pin: Pin, python: str) -> bool:
    return any(pin.allows(Version(f"{python}.{patch}")) for patch in range(30))


def known_candidates(flavor: Flavor) -> list[Candidate]:
    """Return the flavor's builds according to flavors.toml, for advice that needs no network."""
    return [
        Candidate(name, version, variant, python)
        for variant in flavor.variants
        for series in flavor.series
        if variant in series.variants
        for name, version in dict.fromkeys(_family(series.releases))
        for python in series.pythons
    ]


def _family(releases: Iterable[Version]) -> Iterator[tuple[str, Version]]:
    for release in releases:
        yield "torch", release
        for name in COMPANIONS:
            matching = companion_range(name, release)
            series = re.findall(r"\d+\.\d+", str(matching))[0]
            yield from ((name, v) for v in matching.filter(Version(f"{series}.{patch}") for patch in range(4)))
