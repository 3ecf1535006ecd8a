"""Which of the offered torch builds meet the user's pins, best first."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from packaging.version import Version

from torchkiln.flavors import COMPANIONS, Flavor, Variant, companion_range
from torchkiln.net.index import Link
from torchkiln.spec.model import Pin, Spec, applies
from torchkiln.target import PYTHONS


@dataclass(frozen=True)
class Offer:
    """One build of torch or a companion, for one Python."""

    name: str
    version: Version
    variant: Variant
    python: str
    link: Link | None = None
    """The wheel; a conda package has a `build` pattern instead."""
    build: str = ""

    @property
    def release(self) -> Version:
        return Version(self.version.public)


@dataclass(frozen=True)
class Pick:
    """A torch with the companions that match it, wanted or not: another package may need one."""

    torch: Offer
    companions: tuple[Offer, ...]

    @property
    def python(self) -> str:
        return self.torch.python

    @property
    def offers(self) -> tuple[Offer, ...]:
        return (self.torch, *self.companions)


def picks(offers: Sequence[Offer], spec: Spec) -> list[Pick]:
    """In the order of the offers' variants, then by newest torch, then by newest Python."""
    variants = list(dict.fromkeys(offer.variant for offer in offers))
    shelves: dict[tuple[str, Variant, str], list[Offer]] = {}
    pythons = [python for python in PYTHONS if all(allows_python(pin, python) for pin in spec.python)]
    for offer in sorted(offers, key=lambda offer: offer.version, reverse=True):
        if offer.python in pythons and _allowed(offer, pins_on(spec, offer.name, offer.python)):
            shelves.setdefault((offer.name, offer.variant, offer.python), []).append(offer)
    found = []
    for torch in (offer for shelf in shelves.values() for offer in shelf if offer.name == "torch"):
        companions = []
        for name in COMPANIONS:
            matching = companion_range(name, torch.release, any_patch=bool(torch.build))
            shelf = shelves.get((name, torch.variant, torch.python), [])
            companions += [offer for offer in shelf if offer.release in matching][:1]
        if wanted(spec, torch.python) <= {"torch", *(offer.name for offer in companions)}:
            found.append(Pick(torch, tuple(companions)))
    found.sort(key=lambda pick: (pick.torch.version, Version(pick.python)), reverse=True)
    return sorted(found, key=lambda pick: variants.index(pick.torch.variant))


def _allowed(offer: Offer, pins: Sequence[Pin]) -> bool:
    # As with pip, a withdrawn release is taken only when it is asked for exactly.
    withdrawn = offer.link and offer.link.yanked and not any(f"=={offer.release}" in pin.ranges for pin in pins)
    return not withdrawn and all(pin.allows(offer.release) for pin in pins)


def pins_on(spec: Spec, name: str, python: str) -> list[Pin]:
    return [pin for pin in spec.torch if pin.name == name and applies(pin.marker, python)]


def wanted(spec: Spec, python: str) -> set[str]:
    return {"torch"} | {pin.name for pin in spec.torch if pin.requested and applies(pin.marker, python)}


def allows_python(pin: Pin, python: str) -> bool:
    return any(pin.allows(Version(f"{python}.{patch}")) for patch in range(30))


def known_offers(flavor: Flavor) -> list[Offer]:
    """The flavor's builds according to flavors.toml, for advice that needs no network."""
    return [
        Offer(name, version, variant, python)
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
