"""Matching torch with wheels that are compiled against it but do not declare that. The table is in rules.toml."""

import re
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.catalog.flavors import Variant
from torchkiln.spec.model import Pin, PipItem
from torchkiln.spec.rules import PAIRINGS


def torch_pins(item: PipItem) -> Iterator[Pin]:
    """Yield the limit on torch that follows from asking for this package, if any does."""
    if item.name in PAIRINGS and not item.url:
        rows = PAIRINGS[item.name].torch
        ranges = tuple(torch for releases, torch in rows.items() if _overlap(releases, item.specifier))
        if ranges:
            yield Pin("torch", ranges, item.origin, item.marker, requested=False)


def limit_for(name: str, torch: Version, variant: Variant, *, from_pypi: bool) -> str:
    """Return the range of a package's releases that work with this torch."""
    pairing = PAIRINGS[name]
    releases = next((releases for releases, wanted in pairing.torch.items() if torch in SpecifierSet(wanted)), "<0")
    return f"{releases},{pairing.pypi.get(variant.name[:4], pairing.pypi['any'])}" if from_pypi else releases


def _overlap(first: str, second: str) -> bool:
    """Return whether two ranges meet, which they would at one of their own bounds or just after it."""
    bounds = re.findall(r"\d+(?:\.\d+)*", f"{first},{second}")
    near = (f"{bound}{rest}" for bound in bounds for rest in ("", ".0.1"))
    return any(SpecifierSet(f"{first},{second}").filter(near))
