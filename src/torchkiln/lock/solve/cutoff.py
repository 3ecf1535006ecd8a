"""The date after which releases are passed over. One that is only preferred moves on, package by package."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta

from torchkiln.catalog.target import Target
from torchkiln.lock.conflict import Conflict
from torchkiln.net.index import Link
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.spec.rules import matches

_STEPS = tuple(timedelta(days=days) for days in (0, 91, 183, 365, 730, 1461))
# torch imports these, but declares no floor. NumPy stops at 1.23, since 1.24 removed np.float and its kin.
_WITH_TORCH = {"typing-extensions": date.max, "sympy": date.max, "mpmath": date.max, "numpy": date(2022, 12, 1)}


@dataclass(frozen=True)
class Cutoff:
    """A cutoff that the user gave never moves: each method then returns an equal one."""

    as_of: date | None
    is_preferred: bool = False
    moved: Mapping[str, date] = field(default_factory=dict)
    """These packages have a later date of their own."""
    is_lifted: bool = False

    def uv_options(self) -> list[str]:
        if not self.as_of or self.is_lifted:
            return []
        exceptions = (f"--exclude-newer-package={name}={when}T23:59:59Z" for name, when in self.moved.items())
        return [f"--exclude-newer={self.as_of}T23:59:59Z", *exceptions]

    def later_dates(self) -> Iterator[date]:
        """Yield the cutoff's own date, and then ever later ones."""
        return (self.as_of + step for step in _STEPS if self.as_of and self.as_of + step < date.today())

    def lifted(self) -> "Cutoff":
        return replace(self, is_lifted=True) if self.as_of and self.is_preferred else self

    def following_torch(self, released: date) -> "Cutoff":
        """Return the cutoff that lets a newer torch bring along what it imports."""
        return self._moving({name: [min(released, latest, date.today())] for name, latest in _WITH_TORCH.items()})

    def without_limit_on(self, names: Iterable[str]) -> "Cutoff":
        return self._moving({name: [date.today()] for name in names})

    def past(self, conflict: Conflict) -> "Cutoff":
        """Return the cutoff with a later date for each package that uv missed."""
        # uv does not mention a release whose wheel for this platform came after its other files.
        missed = conflict.too_new or {name: None for name in self.moved if name in conflict.packages}
        # What one late package needs is mostly of its own time.
        later = sorted({*self.later_dates(), *self.moved.values(), date.today()})
        dates = {name: [published, *later] if published else later for name, published in missed.items()}
        return self._moving(dates | {name: [date.today()] for name in missed if matches("pip.cuda", name)})

    def with_first_wheels(
        self, files: Mapping[str, Sequence[Link]], versions: Mapping[str, str], target: Target
    ) -> "Cutoff":
        """Return the cutoff at which each release that has wheels only for others gives way to one for the target."""
        dates = {
            name: sorted(link.uploaded for link in links if link.uploaded and target.best_wheel([link.filename]))[:1]
            for name, links in files.items()
            if self.is_preferred and any(wheel_identity(link.url) == (name, versions[name]) for link in links)
        }
        return self._moving(dates)

    def _moving(self, offers: Mapping[str, Sequence[date]]) -> "Cutoff":
        """Return the cutoff that gives each package the first of its offered dates that is later than its own."""
        if not (self.as_of and self.is_preferred) or self.is_lifted:
            return self
        moved = dict(self.moved)
        for name, dates in offers.items():
            if later := next((each for each in dates if each > moved.get(name, self.as_of)), None):
                moved[name] = later
        return replace(self, moved=moved)
