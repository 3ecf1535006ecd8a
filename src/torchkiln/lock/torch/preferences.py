"""Ordering and narrowing the choice of torch and Python by what the repository prefers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import date, timedelta

from packaging.version import Version

from torchkiln.catalog.flavors import Flavor, release_date
from torchkiln.lock.torch.advice import fits
from torchkiln.lock.torch.candidates import CandidateSet
from torchkiln.spec.model import Pin, Spec

# Packages take about this long to have wheels for a new Python.
_PYTHON_SETTLES = timedelta(days=450)
_OLDEST_CHECKED = 7
"""The build's check needs Python 3.7, so an older one is taken only for a pin or a wheel that needs it."""


def with_preferences(spec: Spec, flavors: Sequence[Flavor]) -> Spec:
    """Make each preferred pin a real one, as long as one of the flavors still fits. The rest stay in `preferred`."""
    firm = replace(spec, preferred=[])
    for pin in spec.preferred:
        trial = with_pin(firm, pin)
        firm = (
            trial if any(fits(trial, flavor) for flavor in flavors) else replace(firm, preferred=[*firm.preferred, pin])
        )
    return firm


def with_pin(spec: Spec, pin: Pin) -> Spec:
    return (
        replace(spec, python=[*spec.python, pin]) if pin.name == "python" else replace(spec, torch=[*spec.torch, pin])
    )


def ordered_for_date(choices: Iterable[CandidateSet], as_of: date) -> list[CandidateSet]:
    """Return the choices led by the newest torch at a date, or else the first after it, on a settled Python."""

    def distance(choice: CandidateSet) -> tuple[object, ...]:
        torch, minor = choice.torch.release, Version(choice.python).minor
        late = release_date(torch) > as_of
        too_new = minor > _OLDEST_CHECKED and python_release_date(minor) + _PYTHON_SETTLES > as_of
        # A series' later releases only mend it, so going forward ends at the last of the first series.
        of_torch = (torch.major, torch.minor, -torch.micro) if late else (-torch.major, -torch.minor, -torch.micro)
        return late, of_torch, too_new, minor if too_new else -minor

    return sorted(choices, key=distance)


def python_release_date(minor: int) -> date:
    """Return roughly when a Python came out. Since 3.8 that is each October, and the two before are close enough."""
    return date(2011 + minor, 10, 15)
