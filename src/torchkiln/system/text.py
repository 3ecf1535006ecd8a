"""Reading the text files that people write, however their editor saved them."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli

from torchkiln.system.errors import InputError

MAX_BYTES = 4 << 20

# No-break spaces, zero-width spaces and stray marks come with text pasted from a web page.
PLAIN_SPACES = str.maketrans({"\u00a0": " ", "\udca0": " ", "\u200b": None, "\ufeff": None, "\x1a": None})
_UNWRITTEN: ContextVar[Mapping[Path, bytes] | None] = ContextVar("unwritten", default=None)


@dataclass(frozen=True)
class Origin:
    """A place in a user's file. Line 0 stands for the whole file."""

    file: str
    line: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


@contextmanager
def as_if_written(contents: Mapping[Path, bytes]) -> Iterator[None]:
    """Let `read_text` find these contents in the files, so that an edit can be tried before it is made."""
    token = _UNWRITTEN.set({path.resolve(): content for path, content in contents.items()})
    try:
        yield
    finally:
        _UNWRITTEN.reset(token)


def read_text(path: Path, label: str, *, verbatim: bool = False, markdown: bool = False) -> str:
    """Return a file's text with plain line ends and, unless `verbatim`, plain spaces. `label` names it in errors."""
    try:
        unwritten = (contents := _UNWRITTEN.get()) and contents.get(path.resolve())
        with io.BytesIO(unwritten) if isinstance(unwritten, bytes) else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {label}: {error.strerror}", "check the path") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{label} is over the limit of {MAX_BYTES >> 20} MiB", "is it the right file?")
    not_text = InputError(f"{label} is not a text file", "save it as UTF-8 text")
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except UnicodeError as error:
        raise not_text from error
    if "\0" in text:
        raise not_text
    text = re.sub(r"\r+\n?", "\n", text.removeprefix("\ufeff"))
    if text.startswith("```") and not markdown:
        raise InputError(f"a Markdown fence was copied with the text ({Origin(label, 1)})", "remove the ``` lines")
    if verbatim and (line := line_of(text, "^(?![ \t]*#).*[\udc80-\udcff]")):
        raise InputError(f"a character is not in UTF-8 ({Origin(label, line)})", "save the file as UTF-8")
    return re.sub("[\udc80-\udcff]", "\ufffd", text if verbatim else text.translate(PLAIN_SPACES))


def parse_toml(text: str, label: str) -> dict[str, Any]:
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        hint = 'fix that line; text goes in straight quotes, as in name = "value"'
        raise InputError(f"broken TOML: {error.msg} ({Origin(label, error.lineno)})", hint) from error
    except RecursionError as error:
        raise InputError(f"{label} is nested too deeply", "flatten it") from error


def line_of(text: str, pattern: str) -> int:
    """Return the number of the first line on which `pattern` matches, or 0."""
    found = re.search(pattern, text, re.MULTILINE)
    return text.count("\n", 0, found.start()) + 1 if found else 0


def brief(items: list[str], most: int = 8) -> str:
    """Return a comma-separated list that stays short."""
    rest = len(items) - most
    return ", ".join(items) if rest <= 1 else f"{', '.join(items[:most])} and {rest} more"
