"""The day after which releases are passed over. One that is only preferred moves on, package by package."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, timedelta

from torchkiln.catalog.target import Target
from torchkiln.net.index import Link
from torchkiln.spec.rules import matches
from torchkiln.system.text import brief

_STEPS = tuple(timedelta(days=days) for days in (0, 91, 183, 365, 730, 1461))
_FILTERED = re.compile(
    r"`([\w.-]+)` was filtered by `exclude-newer[^\n]*?(?:requested version, \S+ was published at ([\d-]{10})[^\n]*)?$",
    re.MULTILINE,
)
# torch imports these, but declares no floor. NumPy stops at 1.23, since 1.24 removed np.float and its kin.
_WITH_TORCH = {"typing-extensions": date.max, "sympy": date.max, "mpmath": date.max, "numpy": date(2022, 12, 1)}


@dataclass
class Cutoff:
    day: date | None
    is_preferred: bool = False
    moved: dict[str, date] = field(default_factory=dict)
    """These packages have a later day of their own."""
    is_lifted: bool = False

    def uv_options(self) -> list[str]:
        if not self.day or self.is_lifted:
            return []
        exceptions = (f"--exclude-newer-package={name}={day}T23:59:59Z" for name, day in self.moved.items())
        return [f"--exclude-newer={self.day}T23:59:59Z", *exceptions]

    def later_days(self) -> Iterator[date]:
        """Yield the day itself, and then ever later ones."""
        return (self.day + step for step in _STEPS if self.day and self.day + step < date.today())

    def follow_torch(self, released: date) -> None:
        """A torch that is newer than the day brings what it imports along."""
        for name, latest in _WITH_TORCH.items():
            self._move(name, [min(released, latest, date.today())])

    def free(self, names: Iterable[str]) -> None:
        """Let these packages come from today, unless the day is one that the user gave."""
        for name in names:
            self._move(name, [date.today()])

    def move_on(self, explanation: str) -> bool:
        """Let the packages that uv missed come from a later day. Return whether any did."""
        # uv names no date for a release whose wheel for this platform came after its other files.
        words = set(re.findall(r"[\w.-]+", explanation))
        missed = _FILTERED.findall(explanation) or [(name, "") for name in self.moved if name in words]
        # What one late package needs is mostly of its own time.
        later = sorted({*self.later_days(), *self.moved.values(), date.today()})
        moved = False
        for name, published in missed:
            exact = [date.fromisoformat(published)] if published else []
            moved |= self._move(name, [date.today()] if matches("pip.cuda", name) else exact + later)
        return moved

    def move_to_first_wheel(self, name: str, files: Iterable[Link], target: Target) -> bool:
        """Let a package come from the first day on which it had a wheel for the target. Return whether it moved."""
        days = sorted(link.uploaded for link in files if link.uploaded and target.best_wheel([link.filename]))
        return self._move(name, days[:1])

    def describe(self, uploaded: Mapping[str, date]) -> Iterator[str]:
        """Yield what became of the day, given when each locked package was uploaded."""
        late = [f"{name} ({day})" for name, day in uploaded.items() if self.day and day > self.day]
        if self.is_lifted:
            yield f"took the newest pip packages: they have no solution as of {self.day}, or the mirror has no dates"
        elif late := [each for each in late if not matches("pip.cuda", each.split()[0])]:
            yield f"these needed a later day than {self.day}: {brief(late)}"

    def _move(self, name: str, days: Iterable[date]) -> bool:
        """Give a package the first of these days that is later than its own."""
        if not (self.day and self.is_preferred) or self.is_lifted:
            return False
        if later := next((day for day in days if day > self.moved.get(name, self.day)), None):
            self.moved[name] = later
        return bool(later)
