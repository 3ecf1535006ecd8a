"""What a file says (`Document`), and what that means for a lock (`Spec`)."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import groupby
from pathlib import Path
from typing import Literal

from packaging.markers import Marker, UndefinedComparison, UndefinedEnvironmentName
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.catalog.platforms import DEFAULT_PLATFORM, Platform
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, brief

Action = Literal["read", "dropped", "rewrote", "moved", "added", "chose", "left out"]

NO_DEFAULT_GROUPS = ":none:"
"""Among the chosen groups, this stands for --no-default-groups."""


@dataclass(frozen=True)
class CondaItem:
    name: str
    version: str
    origin: Origin
    build: str = ""
    channel: str = ""
    for_python: bool = False
    """This says whether its build string showed it to be a Python package."""
    marker: str = ""
    """This comes from a selector such as `# [py<38]`."""

    def __str__(self) -> str:
        return f"{self.name} {self.version}".strip()


@dataclass(frozen=True)
class PipItem:
    name: str
    """The name is normalized. An address that does not say what it holds has none."""
    specifier: str
    origin: Origin
    extras: tuple[str, ...] = ()
    marker: str = ""
    url: str = ""
    """This is an address, or a path from the project's folder that starts with a dot or a slash."""
    editable: bool = False
    hashes: tuple[str, ...] = ()
    """If there are any, the locked file must have one of them. Each is written as in `sha256:HEX`."""

    def __str__(self) -> str:
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        marker = f" ; {self.marker}" if self.marker else ""
        if self.url:
            return (f"{self.name}{extras} @ {self.url}" if self.name else self.url + extras) + marker
        return f"{self.name}{extras}{self.specifier}{marker}"


@dataclass(frozen=True)
class Address:
    """A conda channel, a package index, or a page of links."""

    kind: Literal["channel", "index", "links"]
    url: str
    origin: Origin
    only: tuple[str, ...] = ()
    """If any are named, the index serves just these packages."""
    replaces_pypi: bool = False


@dataclass(frozen=True)
class Pin:
    """A limit on Python, torch or a companion. Conda's `a|b` is why there can be several ranges."""

    name: str
    ranges: tuple[str, ...]
    origin: Origin
    marker: str = ""
    requested: bool = True
    """This is false for a constraint, which limits a package without asking for it."""
    by_conda: bool = False
    hashes: tuple[str, ...] = ()

    def allows(self, version: Version) -> bool:
        return any(SpecifierSet(each).contains(version, prereleases=True) for each in self.ranges)

    def __str__(self) -> str:
        return f"{self.name}{' or '.join(self.ranges)} ({self.origin})"


@dataclass(frozen=True)
class Hint:
    """A sign of the variant that the file was written for."""

    variant: str
    what: str
    origin: Origin
    binding: bool = False
    """A binding hint comes from a package that works with no other variant. It may be a major version: cu12."""
    weak: bool = False
    """A weak hint comes from a README or a Dockerfile."""
    exact: bool = False
    """An exact hint names one build of a release, as torch==2.3.1+cu121 does."""


@dataclass(frozen=True)
class LockedVersion:
    """One package of another tool's lock."""

    name: str
    version: str
    marker: str = ""
    url: str = ""
    """This is a git address with its commit."""
    wheels: tuple[str, ...] = ()
    conda_build: str = ""
    """Only a conda package has one."""
    index: str = ""
    """This is the index or the conda channel that served it, if the lock says so."""
    hashes: tuple[str, ...] = ()


@dataclass(frozen=True)
class ExcludeNewer:
    """The spec's own cutoff date, or the age that a release must have reached."""

    limit: date | timedelta
    origin: Origin


@dataclass(frozen=True)
class Note:
    action: Action
    what: str
    why: str
    origin: Origin | None = None


@dataclass(frozen=True)
class Addition:
    """A package that the project is seen to need, although its spec does not ask for it. It gives way to the spec."""

    kind: Literal["step", "module", "system"]
    """A `step` of the README counts as a line of the spec. A `module` is added only if no other package brings it in.
    A `system` package is a program or a library from conda-forge."""
    item: CondaItem | PipItem
    why: str

    @property
    def name(self) -> str:
        return self.item.name

    @property
    def note(self) -> Note:
        return Note("added", str(self.item), self.why, self.item.origin)


@dataclass
class Document:
    """A file and its includes as written, in one shape for all formats."""

    platform: Platform = DEFAULT_PLATFORM
    addresses: list[Address] = field(default_factory=list)
    conda: list[CondaItem] = field(default_factory=list)
    pip: list[PipItem] = field(default_factory=list)
    constraints: list[PipItem] = field(default_factory=list)
    python: list[Pin] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    preferred: list[Pin] = field(default_factory=list)
    """These pins come from other files of the repository, strongest first. Each holds unless it cannot."""
    locked: list[LockedVersion] = field(default_factory=list)
    locked_in: str = ""
    """This file, another tool's lock, gave the `locked` versions."""
    hashed: list[LockedVersion] = field(default_factory=list)
    hashed_in: str = ""
    """This file, another tool's lock, has hashes for the `hashed` versions."""
    editable: list[Path] = field(default_factory=list)
    """The packages in these folders are imported from where they are. Only their dependencies are locked."""
    only_in_wider_digest: list[PipItem] = field(default_factory=list)
    """The first release did not read these items of `pip`, so its locks are not held to them."""
    exported: bool = False
    """This says whether a tool listed a whole environment, rather than a person what they need."""
    routes: list[Address] = field(default_factory=list)
    """These are further addresses, most of which tie packages to one index. No digest covers them."""
    without_pypi: Origin | None = None
    """This line turns PyPI off. In a `Document`, it is pip's --no-index or its like."""
    no_binary: dict[str, Origin] = field(default_factory=dict)
    only_binary: dict[str, Origin] = field(default_factory=dict)
    selectors: dict[Origin, str] = field(default_factory=dict)
    """The packages on these lines have these markers."""
    variables: dict[str, str] = field(default_factory=dict)
    """The image sets these. In a value, `$NAME` is another variable, and `$$` is a dollar sign."""
    exclude_newer: ExcludeNewer | None = None
    refusals: list[InputError] = field(default_factory=list)
    """The first of these is raised before a new lock is made. A lock that is up to date stays in use."""

    def refuse(self, message: str, hint: str) -> None:
        self.refusals.append(InputError(message, hint))


@dataclass
class Spec(Document):
    """A document without anything that chooses torch's build. Its Python and torch are `Pin`s."""

    label: str = ""
    digest: str = ""
    """This changes when the files' meaning does, but not with their comments or line ends."""
    wider_digest: str = ""
    """This also covers what the first release did not read, such as a uv.lock beside the spec."""
    further_digest: str = ""
    """This covers the rest, such as the default groups. It is empty for a spec that has none of that."""
    further_pip: list[PipItem] = field(default_factory=list)
    further_conda: list[CondaItem] = field(default_factory=list)
    """These requirements are not known to be in a lock just because the first two digests match."""
    files: tuple[Path, ...] = ()
    lines: tuple[CondaItem | PipItem, ...] = ()
    """These are the packages as the user wrote them, before any rule."""
    torch: list[Pin] = field(default_factory=list)
    cuda_tools: list[CondaItem] = field(default_factory=list)
    """These are CUDA's compiler and headers, which no wheel of torch brings."""
    hints: list[Hint] = field(default_factory=list)
    additions: list[Addition] = field(default_factory=list)
    """Only a spec that is being solved has these. No digest covers them, so editing code makes no lock stale."""
    on_custom_base: bool = False
    """This says whether it is locked for a build with --base."""

    def of_kind(self, *kinds: str) -> list[Address]:
        return [address for address in self.addresses if address.kind in kinds]


def python_pin(ranges: Iterable[str], origin: Origin) -> Pin:
    # "==3.10" is written for the series, not for 3.10.0.
    return Pin("python", tuple(re.sub(r"^==(3\.\d+)$", r"==\1.*", each) for each in ranges), origin)


def applies(marker: str, python: str, platform: Platform) -> bool:
    """Return whether an environment marker holds in an image with this Python, whatever the host is."""
    version = python if python.count(".") > 1 else f"{python}.99"
    image = {
        "implementation_name": "cpython",
        "implementation_version": version,
        "os_name": "posix",
        "platform_machine": platform.machine,
        "platform_python_implementation": "CPython",
        "platform_release": "0",
        "platform_system": "Linux",
        "platform_version": "",
        "python_full_version": version,
        "python_version": version.rpartition(".")[0],
        "sys_platform": "linux",
    }
    try:
        return not marker or Marker(marker).evaluate(image)
    except (UndefinedComparison, UndefinedEnvironmentName):
        return False


def summarize(notes: Iterable[Note]) -> list[str]:
    """Return one line for each reason, however many packages it concerns."""
    groups: dict[tuple[str, str], list[Note]] = {}
    for note in dict.fromkeys(notes):
        groups.setdefault((note.action, note.why), []).append(note)
    lines = []
    for (action, why), members in groups.items():
        names = brief(list(dict.fromkeys(note.what for note in members)), 12)
        places = _places(note.origin for note in members if note.origin)
        lines.append(f"{action} {names}{f' ({places})' if places else ''}: {why}")
    return lines


def _places(origins: Iterable[Origin]) -> str:
    ordered = sorted(set(origins), key=lambda origin: (origin.file, origin.line))
    parts = []
    for file, group in groupby(ordered, lambda origin: origin.file):
        lines = [str(origin.line) for origin in group if origin.line]
        span = f"{lines[0]}-{lines[-1]}" if len(lines) > 6 else ",".join(lines)
        parts.append(f"{file}:{span}" if lines else file)
    return "; ".join(parts)
