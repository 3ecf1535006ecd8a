"""Which of a spec's files and lists a change goes to. Nothing is written here."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from torchkiln.catalog.flavors import CONDA_NAMES
from torchkiln.project.model import Project
from torchkiln.project.request import checked
from torchkiln.project.settings import FILE_NAME
from torchkiln.spec.conda_syntax import conda_range, parse_conda
from torchkiln.spec.editing import text_lists, toml_lists
from torchkiln.spec.editing.listing import Listing
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.readers import (
    conda_list,
    environment_yml,
    foreign_locks,
    local_project,
    pipfile,
    pixi,
    pyproject_toml,
)
from torchkiln.spec.readers.context import Source
from torchkiln.spec.rules import pypi_name
from torchkiln.system.errors import InputError, suggest
from torchkiln.system.text import PLAIN_SPACES, Origin, read_text

Lists = Callable[[str], Iterator[Listing]]

_TYPED = Origin("the command line")
# This has the order of the readers' table. What another tool generates is not edited.
_FORMATS: list[tuple[Callable[[Source], bool], Lists]] = [
    (foreign_locks.recognizes, lambda text: iter(())),
    (pipfile.recognizes, toml_lists.in_pipfile),
    (pixi.recognizes, toml_lists.in_pixi),
    (lambda source: source.path.suffix == ".py", text_lists.in_setup_py),
    (local_project.is_setup_file, text_lists.in_setup_cfg),
    (pyproject_toml.recognizes, toml_lists.in_pyproject),
    (environment_yml.recognizes, text_lists.in_environment_yml),
    (conda_list.recognizes, lambda text: iter(())),
    (lambda source: True, text_lists.in_requirements),
]


@dataclass
class EditedFile:
    path: Path
    lists: Lists

    def __post_init__(self) -> None:
        self.original = self._on_disk()
        self._encoding = json.detect_encoding(self.original)
        decoded = self.original.decode(self._encoding, "surrogateescape")
        self._line_end = next(iter(re.findall(r"\r*\n|\r", decoded)), "\n")
        text = re.sub(r"\r+\n?", "\n", decoded)
        # Parsers refuse the odd spaces of pasted text. Comments, which may be in any encoding, keep theirs.
        self.text = self._first_text = re.sub(r"(?m)^[^#\n]+", lambda code: code[0].translate(PLAIN_SPACES), text)

    def _on_disk(self) -> bytes:
        return self.path.read_bytes() if self.path.exists() else b""

    @property
    def was_changed_on_disk(self) -> bool:
        return self._on_disk() != self.original

    @property
    def is_changed(self) -> bool:
        return self.text != self._first_text

    @property
    def content(self) -> bytes:
        """Return the bytes to save, in the encoding and with the line ends that the file was found in."""
        return self.text.replace("\n", self._line_end).encode(self._encoding, "surrogateescape")


@dataclass(frozen=True)
class _Place:
    file: EditedFile
    listing: Listing
    index: int

    @property
    def entry(self) -> str:
        return self.listing.entries[self.index]

    @property
    def names(self) -> list[str]:
        """Return the names that it answers to: an address's text, a folder's last part, and torch for pytorch."""
        folder = Path(self.entry.partition("[")[0]).name if self.entry.startswith(".") else ""
        name = canonicalize_name(folder) or _name(self.entry, self.listing)
        on_pypi = {conda: pip for pip, conda in CONDA_NAMES.items()}.get(name) or pypi_name(name)
        return [self.entry, name, *([on_pypi] if self.listing.is_conda else [])]


@dataclass
class SpecEditor:
    project: Project
    paths: Sequence[Path]
    """These are the spec and the files whose packages it takes in, in that order."""
    group: str = ""
    """If one is named, only that group's lists are edited."""
    changes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.files = [EditedFile(path, self._format_of(path)) for path in self.paths]
        self.settings = EditedFile(self.project.root / FILE_NAME, toml_lists.in_settings)

    def add(self, entry: str, *, conda: bool) -> None:
        """Add a package, or change it where it is listed already. `conda` moves it from the pip side."""
        entry = checked("a requirement", entry.strip(), r"[^-].*", "write it as in numpy or 'numpy>=1.26'")
        name, has_limits = _parse(entry, conda=conda)
        places = [place for place in self._places(name or entry) if place.listing.is_main]
        if not conda and places and all(place.listing.is_conda and place.file is not self.settings for place in places):
            item = parse_requirement(entry, _TYPED)
            if not (item.url or item.extras or item.marker):
                entry, conda = parse_conda(places[0].entry, _TYPED).name + conda_range(item.specifier), True
        same = [place for place in places if place.listing.is_conda == conda and _stands_for(entry, place.entry)]
        if same and (not has_limits or same[0].entry == entry):
            self.project.reporter.note(f"{self.project.label(same[0].file.path)} has {same[0].entry} already")
            return
        if same:
            place = min(same, key=lambda place: _marker(place.entry) != _marker(entry))
            if _marker(place.entry) != _marker(entry):
                entry += f" ;{place.entry.partition(';')[2]}"
            place.file.text = place.listing.replace(place.index, entry)
            self._did(place.file, f"{place.entry} -> {entry}")
            return
        file, listing = self._main_list(conda=conda)
        if listing.needs_names and not name:
            raise InputError(f"{self.project.label(file.path)} needs the package's name", f"write 'NAME @ {entry}'")
        file.text = listing.append(entry)
        self._did(file, f"+ {entry}")
        self._remove_all(name, lambda place: conda and place.file is file and not place.listing.is_conda)

    def remove(self, name: str, *, conda: bool) -> None:
        """Remove a package. An extra or a group loses it only if no main list has it."""
        wanted = name if "/" in name else canonicalize_name(re.split(r"[^\w.-]", name.strip())[0])
        places = [place for place in self._places(wanted) if place.listing.is_conda or not conda]
        if not places:
            names = [_name(entry, each) for _, each in self._listings() for entry in each.entries]
            near = suggest(name, dict.fromkeys(filter(None, names)))
            message = f"{self.project.label(self.paths[0])} does not list {name}" + " for conda" * conda
            raise InputError(message, f"`torchkiln why {wanted}` says what brings it in; {near}")
        only_main = any(place.listing.is_main for place in places)
        self._remove_all(wanted, lambda p: (p.listing.is_conda or not conda) and (p.listing.is_main or not only_main))

    def _remove_all(self, name: str, is_meant: Callable[[_Place], bool]) -> None:
        while place := next(filter(is_meant, self._places(name)), None):
            self._did(place.file, f"- {place.entry}")
            place.file.text = place.listing.remove(place.index)

    def _did(self, file: EditedFile, change: str) -> None:
        self.changes.append(f"{self.project.label(file.path)}: {change}")

    def _listings(self) -> Iterator[tuple[EditedFile, Listing]]:
        files = self.files if self.group else (*self.files, self.settings)
        return ((file, listing) for file in files for listing in file.lists(file.text))

    def _places(self, name: str) -> list[_Place]:
        places = (_Place(file, each, n) for file, each in self._listings() for n in range(len(each.entries)))
        return [place for place in places if name and name in place.names]

    def _main_list(self, *, conda: bool) -> tuple[EditedFile, Listing]:
        for file, listing in self._listings():
            if listing.is_main and listing.is_conda == conda:
                return file, listing
        if self.group:
            raise InputError("only pixi has groups of conda packages", "leave out --group")
        message = f"{self.project.label(self.paths[0])} is generated, or computes its packages, so it cannot be edited"
        raise InputError(message, "change what it is made from, or list the packages in a requirements.txt")

    def _format_of(self, path: Path) -> Lists:
        source = Source(path, self.project.label(path), read_text(path, self.project.label(path)))
        lists = next(lists for recognizes, lists in _FORMATS if recognizes(source))
        if self.group and lists not in toml_lists.IN_GROUP:
            raise InputError(
                f"--group needs a pyproject.toml, and {source.label} is not one", "add --spec pyproject.toml"
            )
        return partial(toml_lists.IN_GROUP[lists], self.group) if self.group else lists


def _parse(entry: str, *, conda: bool) -> tuple[str, bool]:
    """Return a package's name, and whether the entry says more than that."""
    item = parse_conda(entry, _TYPED) if conda else parse_requirement(entry, _TYPED)
    name = item.name and canonicalize_name(item.name)
    return name, canonicalize_name(entry) != name


def _name(entry: str, listing: Listing) -> str:
    with suppress(InputError):  # an option, such as -r
        return _parse(entry.replace("\xa0", " ").strip("\u200b\ufeff"), conda=listing.is_conda)[0]
    return ""


def _stands_for(new: str, old: str) -> bool:
    """Return whether a new line replaces an old one. One for another platform, or for some Pythons only, stays."""
    if _marker(new) or not _marker(old):
        return _marker(new) == _marker(old)
    with suppress(ValueError):
        return not re.search("python|extra", _marker(old)) and Marker(old.partition(";")[2].strip()).evaluate()
    return False


def _marker(entry: str) -> str:
    return re.sub(r"[\s'\"]", "", entry.partition(";")[2])
