"""The state that the readers share while they follow a file and its includes."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from torchkiln.spec.model import Document
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, line_of, read_text

MAX_DEPTH = 20
MAX_FILES = 200
MAX_ITEMS = 20_000


def path_of(address: str, folder: Path) -> Path:
    if address.startswith("file:"):
        address = unquote(re.sub(r"^file:(//(localhost)?(?=/))?", "", address))
    return Path(os.path.normpath(folder / os.path.expanduser(address.replace("\\", "/"))))  # noqa: PTH111


@dataclass(frozen=True)
class Source:
    """One file's text."""

    path: Path
    label: str
    text: str

    def at(self, line: int = 0) -> Origin:
        return Origin(self.label, line)

    def at_key(self, key: str, value: str = "") -> Origin:
        """Return the place of a TOML key, or of one that starts so if it ends in an underscore."""
        end = r"\w*" if key.endswith("_") else ""
        return self.at(line_of(self.text, rf"(?i)^[ \t\"']*{re.escape(key)}{end}[\"' ]*=.*{re.escape(value)}"))

    @contextmanager
    def expecting(self, shape: str) -> Iterator[None]:
        """Turn the errors of walking through a table of another shape into one for the user."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{self.label} has a table of the wrong shape", shape, repr(error)) from error


@dataclass
class ReadContext:
    root: Path
    document: Document = field(default_factory=Document)
    extras: Sequence[str] = ()
    groups: Sequence[str] = ()
    _open: list[Source] = field(default_factory=list)
    opened: list[Path] = field(default_factory=list)
    settled: Sequence[Path] = ()
    """Another context has read these files already."""
    unread: list[Origin] = field(default_factory=list)
    """A setup.py computes its requirements at each of these places."""

    def label(self, path: Path) -> str:
        """Return the path from the project's folder, which holds on any machine that has the project."""
        return os.path.relpath(path, self.root)

    def stored_path(self, path: Path) -> str:
        label = self.label(path)
        return label if label.startswith("../") else f"./{label}"

    def index_address(self, address: str, folder: Path) -> str:
        """Return the address of an index or a page of links. One on this disk becomes a path from the project."""
        return address if re.match(r"https?://|\$", address) else self.stored_path(path_of(address, folder))

    def is_open(self, path: Path) -> bool:
        return any(source.path.resolve() == path.resolve() for source in self._open)

    @contextmanager
    def open(self, path: Path, named_at: Origin | None = None) -> Iterator[Source]:
        label = self.label(path)
        if named_at and not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            hint = "an include is found from the folder of the file that names it"
            raise InputError(f"{label} does not exist ({named_at})", hint)
        if self.is_open(path):
            chain = " -> ".join([*(source.label for source in self._open), label])
            raise InputError(f"the includes form a cycle: {chain} ({named_at})", "remove one of them")
        self.opened.append(path)
        if len(self._open) > MAX_DEPTH or len(self.opened) > MAX_FILES:
            message = f"too many includes; the limits are {MAX_DEPTH} deep and {MAX_FILES} in all ({named_at})"
            raise InputError(message, "merge some of the files")
        self._open.append(Source(path, label, read_text(path, label)))
        try:
            yield self._open[-1]
        finally:
            self._open.pop()

    def check_size(self, origin: Origin) -> None:
        document = self.document
        if len(document.conda) + len(document.pip) + len(document.constraints) + len(document.notes) > MAX_ITEMS:
            raise InputError(f"over the limit of {MAX_ITEMS} entries ({origin})", "list only what you import")
