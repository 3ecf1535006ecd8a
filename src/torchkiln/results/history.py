"""Results, arranged by what was built and where it was timed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from torchkiln.image.store import reference
from torchkiln.lock.model import changes
from torchkiln.results.compare import Row, compare_results
from torchkiln.results.model import Result

_MOST_JUDGED = 30


@dataclass(frozen=True)
class Series:
    """The builds of one name on one kind of hardware."""

    name: str
    hardware: str
    builds: tuple[Result, ...]
    """These are each build's newest result, in the order in which the builds were first timed."""

    @property
    def latest(self) -> Result:
        return self.builds[-1]


@dataclass(frozen=True)
class PackageChange:
    name: str
    old: Result
    new: Result
    changes: list[str]


@dataclass(frozen=True)
class Slowdown:
    series: Series
    old: Result
    new: Result
    rows: list[Row]
    """These workloads are surely slower in the newer build, the worst first."""

    @property
    def changes(self) -> list[str]:
        return _torch_first(changes(self.old.packages, self.new.packages))


def name_of(result: Result) -> str:
    return reference(result.build.name, result.build.kind) if result.build else f"torch {result.torch.version}"


def build_of(result: Result) -> str:
    """Return the id of a result's build. Another tool's environment may change, so each of its runs counts as one."""
    return result.build.id if result.build else f"{result.created:%Y-%m-%d %H:%M:%S}"


def arrange(results: Sequence[Result]) -> list[Series]:
    """Group results, which come oldest first, into series. The one that was timed last comes first."""
    groups: dict[tuple[str, str], dict[str, Result]] = {}
    for result in results:
        on_cpu = result.devices[0].type == "cpu"
        key = name_of(result), result.hardware + (f", {result.threads} threads" if on_cpu else "")
        builds = groups[key] = groups.pop(key, {})
        if result.outranks(builds.get(build_of(result))):
            builds[build_of(result)] = result
    return [Series(*key, tuple(builds.values())) for key, builds in reversed(groups.items())]


def package_changes(results: Sequence[Result]) -> list[PackageChange]:
    """Return what changed between each build and the one before it of the same name, newest first."""
    builds: dict[str, dict[str, Result]] = {}
    for result in results:
        builds.setdefault(name_of(result), {}).setdefault(build_of(result), result)
    found = [
        PackageChange(name, old, new, changed)
        for name, history in builds.items()
        for old, new in pairwise(history.values())
        if (changed := _torch_first(changes(old.packages, new.packages)))
    ]
    return sorted(found, key=lambda change: change.new.created, reverse=True)


def slowdowns(all_series: Sequence[Series]) -> list[Slowdown]:
    """Judge each build against the one before it on the same hardware, as `compare` does. The newest come first."""
    found = []
    for series in all_series:
        for old, new in pairwise(series.builds[-_MOST_JUDGED:]):
            slower = [row for row in compare_results(old, new, "", "").rows if row.verdict == "slower"]
            if slower:
                found.append(Slowdown(series, old, new, sorted(slower, key=lambda row: -(row.ratio or 0))))
    return sorted(found, key=lambda each: each.new.created, reverse=True)


def _torch_first(changed: list[str]) -> list[str]:
    return sorted(changed, key=lambda change: "torch" not in change)
