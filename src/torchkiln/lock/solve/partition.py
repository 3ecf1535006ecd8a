"""Which packages go to conda and which to pip, for one torch. What the solvers find can move them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from typing import Any

import rattler
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.catalog.flavors import CONDA_NAMES, CORE, TRITONS
from torchkiln.conda.channels import Channels, is_python_package, runs_on
from torchkiln.conda.lockfile import CondaPackage, dependency_closure
from torchkiln.lock.conflict import Conflict, Kind
from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.cuda_tools import cuda_tools_for
from torchkiln.lock.solve.local_index import Stub
from torchkiln.lock.solve.provided import Provided
from torchkiln.lock.torch.candidates import CandidateSet, wanted
from torchkiln.net.urls import redact, strip_credentials
from torchkiln.project.settings import FILE_NAME
from torchkiln.spec.conda_syntax import conda_range, is_within, pip_ranges
from torchkiln.spec.model import CondaItem, Note, PipItem, Spec, applies
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.rewrite import COMMUNITY, PIP_RUNS_LAST
from torchkiln.spec.rules import LIBRARIES, LIMITS, OPENCV, TRITON_FOR_TORCH, is_public, matches, pypi_name
from torchkiln.system.errors import InputError, Unsatisfiable
from torchkiln.system.text import Origin

OURS = Origin("")
"""This is the origin of what torchkiln adds."""

_SECOND_TORCH = "to the pip side, since conda's would bring a second torch"
_NOT_ON_CONDA = "to the pip side at the same version, which the channels lack for this Python"
_CONFLICT = "to the pip side at the same versions, since conda cannot install them together"

_ARM_VARIANT = "arm-variant"
"""This package chooses between CUDA for Arm servers (sbsa) and for Jetson boards (tegra)."""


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
    libraries: tuple[Requirement, ...] = ()
    tritons: tuple[Stub, ...] = ()
    """torch's own Triton stands in for these."""
    for_conda_torch: tuple[PipItem, ...] = ()
    """conda's torch needs these wheels, but does not ask for them."""
    is_rearranged: bool = field(default=False, compare=False)
    """This says whether the conda side is no longer as a person wrote it, so that a conflict may not be theirs."""
    notes: tuple[Note, ...] = field(default=(), compare=False)

    @property
    def conda_owns_torch(self) -> bool:
        return bool(self.choice.torch.build)

    @property
    def _tied_to_pip(self) -> set[str]:
        return {*self.spec.no_binary, *(name for address in self.spec.addresses for name in address.only)}

    @property
    def requested(self) -> list[str]:
        return sorted({item.name for item in self.conda} | {item.name for item in self.pip if item.name} | self.family)

    def conda_specs(self) -> list[str]:
        ranges: dict[str, list[str]] = {}
        for library in self.libraries:
            ranges.setdefault(library.name, []).append(str(library.specifier))
        builds = {}
        for item in map(self._from_its_channel, self.conda):
            ranges.setdefault(item.name, []).append(item.version)
            builds[item.name] = item.build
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
        origins = {pin.name: pin.origin for pin in self.spec.torch if pin.requested}
        return [PipItem(name, "", origins.get(name, OURS)) for name in added] + list(self.pip)

    def second_torch_in(self, locked: Sequence[CondaPackage]) -> Conflict | None:
        """Return a conflict if conda has brought in a torch of its own beside the wheel."""

        def brings_torch(name: str) -> bool:
            return any(package.name in ("pytorch", "libtorch") for package in dependency_closure([name], locked))

        culprits = [item for item in self.conda if not self.conda_owns_torch and brings_torch(item.name)]
        if not culprits:
            return None
        first = min(culprits, key=self._is_python)
        message = f"{first.name} needs conda's own torch, which would be a second one ({first.origin})"
        error = Unsatisfiable(message, "remove it, or let conda supply torch: --source conda-forge")
        can_move = self._is_python(first)
        return (
            Conflict(Kind.SECOND_TORCH, error, frozenset(i.name for i in culprits))
            if can_move
            else Conflict(Kind.CONDA, error)
        )

    def without_second_torch(self, names: Collection[str]) -> "Partition":
        return self._moving([item for item in self.conda if item.name in names], _SECOND_TORCH)

    def broken_limits_in(self, locked: Sequence[CondaPackage], provided: Mapping[str, Provided]) -> Conflict | None:
        """Return a conflict if what conda has brought in goes against the pip side's pins or the limits."""
        versions, caps = {package.name: package.version for package in locked}, []
        for item in (*self.pip, *self.constraints):
            found = provided.get(item.name)
            if found and (item.url or item.hashes or item.name in self._tied_to_pip):
                message = f"{item.name} is to be one of pip's files, but a conda package needs it too ({item.origin})"
                return Conflict(Kind.BOTH_SIDES, Unsatisfiable(message, "move the packages that need it under `pip:`"))
            name, version = (found.by.name, found.stub.version) if found else (item.name, versions.get(item.name))
            if version and (found or item.origin == OURS) and not is_within(version, conda_range(item.specifier)):
                caps.append((name, conda_range(item.specifier)))
        if (cuda := self.choice.torch.variant.cuda) and "cuda-version" in versions:
            major = f"{cuda.partition('.')[0]}.*"
            caps += [] if is_within(versions["cuda-version"], major) else [("cuda-version", major)]
        new = tuple(cap for cap in caps if cap not in self.caps)
        return (
            Conflict(Kind.BEYOND_LIMITS, Unsatisfiable("conda breaks the pip side's pins"), ranges=new) if new else None
        )

    def with_caps(self, caps: Sequence[tuple[str, str]]) -> "Partition":
        capped = replace(self, caps=tuple(dict.fromkeys([*self.caps, *caps])), is_rearranged=True)
        return self if capped == self else capped

    def capped_at(self, unhindered: Sequence[PipPackage], provided: Mapping[str, Provided]) -> "Partition":
        """Return the partition that holds conda back to the versions that pip would take by itself."""
        shared = ((p, provided[p.name]) for p in unhindered if p.name in provided and p.name not in CORE)
        older = ((p, found) for p, found in shared if Version(p.version) < Version(found.stub.version))
        return self.with_caps([(found.by.name, f"<={package.version}") for package, found in older])

    def with_companions(self, names: Iterable[str]) -> "Partition":
        """Return the partition in which conda, if it supplies torch, also supplies the companions that pip needs."""
        return replace(self, family=self.family | (set(names) & set(CORE))) if self.conda_owns_torch else self

    def with_one_opencv(self, solved: Sequence[PipPackage]) -> tuple["Partition", tuple[PipPackage, ...]]:
        """Return the partition and the packages with one OpenCV: the one that the user named, or else the fullest."""
        pinned = {item.name: bool(item.specifier) for item in self.pip}
        builds = [name for name in OPENCV if any(package.name == name for package in solved)]
        kept = min(builds, key=lambda name: (not pinned.get(name), name not in pinned), default="")
        surplus = [name for name in builds if name != kept]
        notes = [Note("dropped", name, f"only one build can own cv2, and {kept} does") for name in surplus]
        return self._changed(*notes), tuple(package for package in solved if package.name not in surplus)

    def with_one_triton(self, solved: Sequence[PipPackage]) -> "Partition":
        tritons, on_rocm = [p for p in solved if p.name in TRITONS], bool(self.choice.torch.variant.rocm)
        tritons.sort(key=lambda p: (("rocm" in p.name) != on_rocm, p.name != "triton"))
        notes = [Note("dropped", p.name, f"torch's own {tritons[0].name} takes its place") for p in tritons[1:]]
        stubs = [Stub(package.name, Version(tritons[0].version).public) for package in tritons[1:]]
        return self._changed(*notes, tritons=(*self.tritons, *stubs))

    def with_missing_triton(self) -> "Partition":
        """Return the partition with Triton's wheel, if torch is a CUDA build from conda that comes without Triton."""
        torch = self.choice.torch
        release = TRITON_FOR_TORCH.get(f"{torch.version.major}.{torch.version.minor}")
        if not (self.conda_owns_torch and torch.variant.cuda and release) or "triton" in self.requested:
            return self
        listed = self.channels.records(["pytorch"])["pytorch"]
        builds = (r for r in listed if str(r.version) == str(torch.version) and fnmatch(str(r.build), torch.build))
        has_own = all(any(each.split()[0] == "triton" for each in build.depends) for build in builds)
        if has_own or not self.pip_has(item := PipItem("triton", release, OURS)):
            return self
        note = Note("added", str(item), "torch.compile needs it on a GPU, and conda's torch comes without it")
        return self._changed(note, for_conda_torch=(item,))

    def with_libraries(self, wheels: Mapping[str, str], present: Iterable[str] | None = None) -> "Partition":
        """Return the partition with what these wheels load from the system, unless a `present` package supplies it.

        An empty version is one that is not known yet, and so is a `present` of None.
        """
        libraries, notes = list(self.libraries), []
        for rule in LIBRARIES:
            among = {item.name for item in self.pip} & wheels.keys() if rule.if_named else wheels
            found = (
                (each.specifier, wheels[each.name])
                for each in map(Requirement, rule.wheels.split())
                if each.name in among
            )
            is_needed = any(not specifier or (version and version in specifier) for specifier, version in found)
            is_met = rule.unless and (present is None or set(rule.unless.split()) & set(present))
            if is_met or not is_needed or self.python not in SpecifierSet(rule.python):
                continue
            if rule.advice:
                notes.append(Note("left out", rule.advice, rule.why))
            elif rule.unless_base and self.spec.on_custom_base:
                notes.append(Note("left out", rule.conda, f"{rule.why}; the base is relied on for that"))
            elif new := [each for each in map(Requirement, rule.conda.split()) if each not in libraries]:
                libraries += new
                notes.append(Note("added", ", ".join(map(str, new)), rule.why))
        return self._changed(*notes, libraries=tuple(libraries))

    def with_known_limits(self, versions: Mapping[str, str]) -> "Partition":
        """Return the partition with the limits that rules.toml has for packages at these versions."""
        pinned = {item.name for item in self.pip + self.constraints if item.specifier}
        pinned |= {item.name for item in self.conda if item.version}
        limited = self
        for rule in LIMITS:
            limit, package = parse_requirement(rule.limit, OURS), Requirement(rule.beside)
            relevant = package.name in versions and versions[package.name] in package.specifier
            gives_way = (rule.conda and not self.conda_owns_torch) or (rule.soft and limit.name in pinned)
            if relevant and not gives_way and limit not in limited.constraints:
                self._refuse_pins_beyond(limit, rule.why)
                pinned.add(limit.name)
                limited = limited._changed(
                    Note("added", rule.limit, rule.why), constraints=(*limited.constraints, limit)
                )
                if any(item.name == limit.name for item in self.conda):
                    others = (cap for cap in limited.caps if cap[0] != limit.name)
                    limited = replace(limited, caps=(*others, (limit.name, conda_range(limit.specifier))))
        return limited

    def with_limits(self, limits: Iterable[tuple[str, str]]) -> "Partition":
        """Return the partition with limits that a solution has shown to be needed. The user's own pins win."""
        constraints, notes = list(self.constraints), []
        for text, why in limits:
            limit = parse_requirement(text, OURS)
            pins = [item.specifier for item in self.pip if item.name == limit.name]
            floors = (each.version for pin in pins for each in SpecifierSet(pin) if each.operator[0] in ">~")
            if any(pin.startswith("==") for pin in pins) or any(f not in SpecifierSet(limit.specifier) for f in floors):
                notes.append(Note("left out", text, f"{why}, but the spec's own pin wins"))
            elif limit not in constraints:
                constraints.append(limit)
                notes.append(Note("added", text, why))
        return self._changed(*notes, constraints=tuple(constraints))

    def without_exported_pins(self, names: Collection[str]) -> "Partition":
        """Return the partition without those pins of a conda export that have moved to pip and have these names."""
        exported = {item.origin for item in self.spec.conda if self.spec.exported}
        clashing = [item for item in self.pip if item.name in names and item.origin in exported]
        why = f"the wheel of torch {self.choice.torch.release} needs another version than conda's torch did"
        notes = (Note("dropped", f"the pin {item}", why, item.origin) for item in clashing)
        return self._changed(*notes, pip=tuple(item for item in self.pip if item not in clashing))

    def relaxed(self, *, always: bool = False) -> "Partition":
        """Return the partition that gives pip what it has wheels of, or else that drops an export's conda pins.

        A conda side that is still as a person wrote it stays as it is, unless `always` is set.
        """
        candidates = self.conda if always or self.is_rearranged else ()
        candidates = tuple(item for item in candidates if not self._private_channel(item))
        if movable := [item for item in candidates if self._is_python(item) and self.pip_has(_as_pip(item))]:
            return replace(self._moving(movable, _CONFLICT), caps=())
        pinned = [item for item in self.conda if item.version and self.spec.exported]
        why = "the export's programs conflict on these channels"
        loose = tuple(replace(item, version="", build="") if item in pinned else item for item in self.conda)
        return self._changed(*(Note("dropped", f"the pin {item}", why, item.origin) for item in pinned), conda=loose)

    def _from_its_channel(self, item: CondaItem) -> CondaItem:
        """Return the item with its own channel's build where channels compete, as conda-lock loses `channel::`."""
        if not item.channel:
            return item
        listed, prefix = self._usable(item), self.channels.address_of(item.channel)
        own = [record for record in listed if strip_credentials(record.url).startswith(prefix)]
        if len(own) in (0, len(listed)):
            return item
        best = max(own, key=lambda record: (record.version, record.build_number))
        return replace(item, version=f"=={best.version}", build=str(best.build))

    def _usable(self, item: CondaItem) -> list[rattler.RepoDataRecord]:
        in_range = (record for record in self._records(item) if is_within(str(record.version), item.version))
        return [record for record in in_range if runs_on(record, self.choice.python)]

    def _placing(self, item: CondaItem) -> "Partition":
        """Return the partition with one of the spec's conda items on the side where it can be had."""
        available, others = bool(self._usable(item)), tuple(each for each in self.conda if each is not item)
        pins = (each for each in self.spec.pip if (each.specifier or each.url) and each.name == pypi_name(item.name))
        if item.channel not in ("", COMMUNITY) and not self.spec.exported:
            listed, prefix = self._usable(item) or self._records(item), self.channels.address_of(item.channel)
            if not any(strip_credentials(record.url).startswith(prefix) for record in listed):
                message = f"{item} is to come from {redact(item.channel)}, which does not have it ({item.origin})"
                raise Unsatisfiable(message, "correct the channel or the version, or leave the channel out")
        if matches("conda.need_torch", item.name) and not (self.conda_owns_torch and available):
            return self._moving([item], _NOT_ON_CONDA if self.conda_owns_torch else _SECOND_TORCH)
        if any(pin in self.pip for pin in pins) and self._is_python(item):
            return self._changed(Note("dropped", f"conda's {item.name}", PIP_RUNS_LAST, item.origin), conda=others)
        if available:
            return self
        if self._is_python(item):
            return self._moving([item], _NOT_ON_CONDA)
        if self.spec.exported and item.origin.file != FILE_NAME:
            why = "a part of the export that the channels lack"
            return self._changed(Note("dropped", str(item), why, item.origin), conda=others)
        raise _not_listed(item, self._records(item))

    def _refuse_pins_beyond(self, limit: PipItem, why: str) -> None:
        on_conda = [_as_pip(item) for item in self.conda if item.name == limit.name]
        for item in (item for item in (*self.pip, *on_conda) if item.name == limit.name):
            floors = [c.version.removesuffix(".*") for c in SpecifierSet(item.specifier) if c.operator[0] in "=>~"]
            if any(floor not in SpecifierSet(limit.specifier) for floor in floors):
                message = f"{item} ({item.origin}) cannot go with torch {self.choice.torch.release}: {why}"
                raise Unsatisfiable(message, f"pin {limit}, or take a newer torch")

    def _private_channel(self, item: CondaItem) -> str:
        """Return the private channel that has this package, if pip would take a public namesake in its place."""
        private = (each.url for each in self.spec.of_kind("channel") if re.search(r"://|^\$", each.url))
        for url in (url for url in private if not is_public(url)):
            prefix = self.channels.address_of(url)
            if any(strip_credentials(record.url).startswith(prefix) for record in self._records(item)):
                return "" if self.own_index_has(pypi_name(item.name)) else url
        return ""

    def _is_python(self, item: CondaItem) -> bool:
        return item.for_python or any(map(is_python_package, self._records(item)))

    def _records(self, item: CondaItem) -> list[rattler.RepoDataRecord]:
        return self.channels.records([item.name])[item.name]

    def _moving(self, items: Sequence[CondaItem], why: str) -> "Partition":
        for item in items:
            if channel := self._private_channel(item):
                message = f"{item} ({item.origin}) is in {redact(channel)}, and would have to move {why}"
                raise Unsatisfiable(
                    message, "pin a version that fits; if PyPI's package is meant, list it under `pip:`"
                )
        moved = [(item, _as_pip(item)) for item in items]
        notes = (
            Note("moved", a.name if a.name == b.name else f"{a.name} as {b.name}", why, a.origin) for a, b in moved
        )
        conda = tuple(item for item in self.conda if not any(item is each for each in items))
        return self._changed(*notes, conda=conda, pip=(*self.pip, *(b for _, b in moved)), is_rearranged=True)

    def _changed(self, *notes: Note, **changes: Any) -> "Partition":
        return replace(self, notes=self.notes + notes, **changes)


def first_partition(
    spec: Spec,
    choice: CandidateSet,
    channels: Channels,
    pip_has: Callable[[PipItem], bool],
    own_index_has: Callable[[str], bool] = lambda name: False,
) -> Partition:
    """Return where the spec's packages go before anything is solved."""
    records = channels.records(["python", *(item.name for item in spec.conda)])
    python, python_spec, notes = _choose_python(spec, choice.python, records["python"])
    conda = tuple(item for item in spec.conda if applies(item.marker, choice.python, spec.platform))
    partition = Partition(
        spec,
        choice,
        channels,
        pip_has,
        own_index_has,
        python,
        python_spec,
        family=frozenset(wanted(spec, choice.python)),
        conda=conda,
        pip=tuple(item for item in spec.pip if applies(item.marker, choice.python, spec.platform)),
        constraints=tuple(i for i in spec.constraints if applies(i.marker, choice.python, spec.platform) and not i.url),
        is_rearranged=spec.exported,
        notes=notes,
    )
    for item in conda:
        partition = partition._placing(item)
    tools, said = cuda_tools_for(spec, choice.torch, channels)
    caps = (("cuda-version", f"{choice.torch.variant.cuda}.*"),) if tools else ()
    partition = partition._changed(*said, libraries=tuple(map(Requirement, tools)), caps=caps)
    partition = partition.with_known_limits({"torch": str(choice.torch.release)}).with_missing_triton()
    return partition.with_libraries({item.name: "" for item in partition.pip})


def _choose_python(
    spec: Spec, series: str, records: Sequence[rattler.RepoDataRecord]
) -> tuple[str, str, tuple[Note, ...]]:
    """Return the release that conda will probably take, the spec for it, and a note if the pin cannot be kept."""
    texts = {str(record.version) for record in records}
    listed = sorted(Version(text) for text in texts if text.removeprefix(f"{series}.").isdigit())
    if not listed:
        raise Unsatisfiable(f"the conda channels have no Python {series}", "pin another Python")
    allowed = [version for version in listed if all(pin.allows(version) for pin in spec.python)]
    if allowed:
        return str(allowed[-1]), f"python {series}.*" if allowed == listed else f"python =={allowed[-1]}", ()
    pin, why = spec.python[0], "the conda channels lack that patch release"
    note = Note("rewrote", f"python{pin.ranges[0]} as {series}.*", why, pin.origin)
    return str(listed[-1]), f"python {series}.*", (note,)


def _as_pip(item: CondaItem) -> PipItem:
    # pip cannot say "or"; of several alternatives, the last is the newest by convention.
    name, specifier = pypi_name(item.name), pip_ranges(item)[-1]
    if name.startswith("opencv-"):  # its wheels add a fourth number
        specifier = re.sub(r"^==\d+\.\d+\.\d+$", r"\g<0>.*", specifier)
    return PipItem(name, specifier, item.origin)


def _all_of(ranges: Iterable[str]) -> str:
    given = list(dict.fromkeys(filter(None, ranges)))
    return ",".join(f"({each})" if "|" in each and len(given) > 1 else each for each in given) or "*"


def _not_listed(item: CondaItem, records: Sequence[rattler.RepoDataRecord]) -> InputError:
    if not records:
        hint = "check the name; add its channel, or move it under `- pip:` if it is on PyPI"
        return InputError(f"no conda channel has {item.name} ({item.origin})", hint)
    versions = dict.fromkeys(str(version) for version in sorted(record.version for record in records))
    return Unsatisfiable(
        f"no conda channel has {item} ({item.origin})", f"the newest are {', '.join(list(versions)[-6:])}"
    )
