"""Which packages go to conda and which to pip, for one torch."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import rattler
from packaging.requirements import Requirement
from packaging.version import Version

from torchkiln.catalog.flavors import CONDA_NAMES, CORE
from torchkiln.conda.channels import Channels, is_python_package, runs_on
from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.local_index import Stub
from torchkiln.lock.solve.provided import Provided
from torchkiln.lock.torch.candidates import CandidateSet
from torchkiln.net.urls import strip_credentials
from torchkiln.spec.conda_syntax import is_within, pip_ranges
from torchkiln.spec.model import CondaItem, Note, PipItem, Spec
from torchkiln.spec.rules import pypi_name
from torchkiln.system.text import Origin

OURS = Origin("")
"""This is the origin of what torchkiln adds."""

_ARM_VARIANT = "arm-variant"
"""This package chooses between CUDA for Arm servers (sbsa) and for Jetson boards (tegra)."""


@dataclass(frozen=True)
class PublishedBuild:
    """A build of an extension for just this torch, which takes the place of its source."""

    name: str
    item: CondaItem | PipItem
    setting: str = ""
    """This setting gives the server of a wheel."""


@dataclass(frozen=True)
class Partition:
    """Two partitions are equal if they ask the solvers for the same, so a change calls for solving again."""

    spec: Spec = field(compare=False)
    choice: CandidateSet
    channels: Channels = field(compare=False)
    pip_has: Callable[[PipItem], bool] = field(compare=False)
    """This says whether an index has a wheel for an item."""
    own_index_has: Callable[[str], bool] = field(compare=False)
    python: str = field(compare=False)
    """This is the release that conda has taken, or will probably take."""
    python_spec: str
    family: frozenset[str]
    """These are torch and the companions that are to be installed."""
    conda: tuple[CondaItem, ...]
    pip: tuple[PipItem, ...]
    constraints: tuple[PipItem, ...]
    caps: tuple[tuple[str, str], ...] = ()
    """conda is held to these ranges, if it takes these packages at all."""
    replaced: tuple[tuple[str, str], ...] = ()
    """conda's torch brings in these packages, and the wheels of these versions take their place."""
    libraries: tuple[Requirement, ...] = ()
    given_up: frozenset[str] = frozenset()
    """These libraries have led to a conflict, and the packages can be imported without them."""
    tritons: tuple[Stub, ...] = ()
    """torch's own Triton stands in for these."""
    for_conda_torch: tuple[PipItem, ...] = ()
    """conda's torch needs these wheels, but does not ask for them."""
    prebuilt: tuple[PublishedBuild, ...] = ()
    compiled: frozenset[str] = frozenset()
    """The published builds of these packages have led to a conflict."""
    is_rearranged: bool = field(default=False, compare=False)
    """This says whether the conda side is no longer as a person wrote it, so that a conflict may not be theirs."""
    notes: tuple[Note, ...] = field(default=(), compare=False)

    @property
    def conda_owns_torch(self) -> bool:
        return bool(self.choice.torch.build)

    @property
    def requested(self) -> list[str]:
        return sorted({item.name for item in self.conda} | {item.name for item in self.pip if item.name} | self.family)

    def conda_specs(self) -> list[str]:
        ranges: dict[str, list[str]] = {}
        for library in self.libraries:
            if not any(item.name == library.name and item.version for item in self.conda):  # the user's pin wins
                ranges.setdefault(library.name, []).append(str(library.specifier))
        builds = {}
        for item in map(self._from_its_channel, self.conda):
            ranges.setdefault(item.name, []).append(item.version)
            builds[item.name] = item.build
        for published in (each.item for each in self.prebuilt if isinstance(each.item, CondaItem)):
            ranges[published.name], builds[published.name] = [published.version], published.build
        for name, cap in self.caps:
            ranges.setdefault(name, []).append(cap)
        if self.conda_owns_torch:
            ranges = {"pip": [], "setuptools": []} | ranges
            for candidate in self.choice.candidates:
                if candidate.name in self.family:
                    ranges[CONDA_NAMES[candidate.name]] = [f"=={candidate.version}"]
                    builds[CONDA_NAMES[candidate.name]] = candidate.build
            if cuda := self.choice.torch.variant.cuda:
                ranges["cuda-version"] = [f"{cuda}.*"]
                if self.spec.platform.machine == "aarch64" and self.channels.records([_ARM_VARIANT])[_ARM_VARIANT]:
                    ranges[_ARM_VARIANT], builds[_ARM_VARIANT] = [], "sbsa"
        specs = (f"{name} {_all_of(each)} {builds.get(name, '')}" for name, each in sorted(ranges.items()))
        return [self.python_spec, *(spec.strip().removesuffix(" *") for spec in specs)]

    def pip_items(self) -> list[PipItem]:
        """Return what pip is asked for. torch leads, so that the solver settles it first."""
        if self.conda_owns_torch:
            return [*self.for_conda_torch, *self.pip]
        # Much research code, and Triton, imports setuptools without asking for it.
        added = [*(name for name in CORE if name in self.family), "pip", "setuptools"]
        wheels = [each.item for each in self.prebuilt if isinstance(each.item, PipItem)]
        origins = {pin.name: pin.origin for pin in self.spec.torch if pin.requested}
        return [PipItem(name, "", origins.get(name, OURS)) for name in added] + [*self.pip, *wheels]

    def with_caps(self, caps: Sequence[tuple[str, str]]) -> "Partition":
        capped = replace(self, caps=tuple(dict.fromkeys([*self.caps, *caps])), is_rearranged=True)
        return self if capped == self else capped

    def capped_at(self, unhindered: Sequence[PipPackage], provided: Mapping[str, Provided]) -> "Partition":
        """Return the partition that holds conda back to the versions that pip would take by itself."""
        shared = ((p, provided[p.name]) for p in unhindered if p.name in provided and p.name not in CORE)
        older = ((p, found) for p, found in shared if Version(p.version) < Version(found.stub.version))
        return self.with_caps([(found.by.name, f"<={package.version}") for package, found in older])

    def _from_its_channel(self, item: CondaItem) -> CondaItem:
        """Return the item with its own channel's build where channels compete, as conda-lock loses `channel::`."""
        if not item.channel:
            return item
        listed, prefix = self.usable(item), self.channels.address_of(item.channel)
        own = [record for record in listed if strip_credentials(record.url).startswith(prefix)]
        if len(own) in (0, len(listed)):
            return item
        best = max(own, key=lambda record: (record.version, record.build_number))
        return replace(item, version=f"=={best.version}", build=str(best.build))

    def usable(self, item: CondaItem) -> list[rattler.RepoDataRecord]:
        in_range = (record for record in self.records(item) if is_within(str(record.version), item.version))
        return [record for record in in_range if runs_on(record, self.choice.python)]

    def is_python(self, item: CondaItem) -> bool:
        return item.for_python or any(map(is_python_package, self.records(item)))

    def records(self, item: CondaItem) -> list[rattler.RepoDataRecord]:
        return self.channels.records([item.name])[item.name]

    def changed(self, *notes: Note, **changes: Any) -> "Partition":
        return replace(self, notes=self.notes + notes, **changes)


def as_pip(item: CondaItem) -> PipItem:
    # pip cannot say "or"; of several alternatives, the last is the newest by convention.
    name, specifier = pypi_name(item.name), pip_ranges(item)[-1]
    if name.startswith("opencv-"):  # its wheels add a fourth number
        specifier = re.sub(r"^==\d+\.\d+\.\d+$", r"\g<0>.*", specifier)
    return PipItem(name, specifier, item.origin)


def _all_of(ranges: Iterable[str]) -> str:
    given = list(dict.fromkeys(filter(None, ranges)))
    return ",".join(f"({each})" if "|" in each and len(given) > 1 else each for each in given) or "*"
