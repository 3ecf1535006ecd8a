"""A Dockerfile's text as instructions."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchkiln.system.errors import InputError, suggest
from torchkiln.system.text import Origin

KEYWORDS = (
    *("ADD", "ARG", "CMD", "COPY", "ENTRYPOINT", "ENV", "EXPOSE", "FROM", "HEALTHCHECK", "LABEL", "MAINTAINER"),
    *("ONBUILD", "RUN", "SHELL", "STOPSIGNAL", "USER", "VOLUME", "WORKDIR"),
)

_DIRECTIVE = re.compile(r"\s*#\s*(syntax|escape|check)\s*=\s*(\S.*?)\s*", re.IGNORECASE)
_FLAG = re.compile(r"""--([\w-]+)(?:=((?:[^\s"']|"[^"]*"|'[^']*')*))?(?:\s+|$)""")
_HEREDOC = re.compile(r"""\d*<<(-?)\s*([^<\s]+)""")


@dataclass(frozen=True)
class Heredoc:
    opener: str
    name: str
    raw: str
    """These are the lines as written, the closing one included."""
    content: str
    expands: bool


@dataclass(frozen=True)
class Instruction:
    keyword: str
    flags: tuple[tuple[str, str], ...]
    pieces: tuple[str, ...]
    """These are the arguments, cut where the lines were continued."""
    origin: Origin
    heredocs: tuple[Heredoc, ...] = ()
    comments: tuple[str, ...] = ()
    """These are the comments and the empty lines before it, and the comments among its own lines."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def as_list(self) -> list[str] | None:
        """Return the words of the JSON form, or None for any other form."""
        try:
            words = json.loads(self.text) if self.text.startswith("[") else None
        except (ValueError, RecursionError):
            return None
        if words is None or not all(isinstance(word, str) for word in words):
            return None
        return [re.sub("[\ud800-\udfff]", "\ufffd", word) for word in words]

    def __str__(self) -> str:
        flags = (f"--{name}={value}" if value else f"--{name}" for name, value in self.flags)
        return " ".join([self.keyword, *flags, *self.text.split()])

    def refuse(self, problem: str, hint: str) -> InputError:
        return InputError(f"{problem} ({self.origin})", hint)


@dataclass(frozen=True)
class Dockerfile:
    escape: str
    instructions: tuple[Instruction, ...]


def parse_dockerfile(text: str, label: str) -> Dockerfile:
    lines = text.split("\n")
    escape = "\\"
    for number, line in enumerate(lines, 1):
        directive = _DIRECTIVE.fullmatch(line)
        if not directive:
            break
        if directive[1].lower() == "escape":
            escape = directive[2]
            if escape not in ("\\", "`"):
                raise InputError(f"{escape!r} cannot be the escape ({Origin(label, number)})", "use \\ or `")
    return Dockerfile(escape, tuple(_instructions(iter(enumerate(lines, 1)), escape, label)))


def split_words(text: str, escape: str) -> list[str]:
    """Return words with their quotes and escapes still in them."""
    mark = re.escape(escape)
    return re.findall(rf"""(?:{mark}.|'[^']*'|"(?:{mark}.|[^"{mark}])*"|\S)+""", text)


def _instructions(lines: Iterator[tuple[int, str]], escape: str, label: str) -> Iterator[Instruction]:
    mark = re.escape(escape)
    continued = re.compile(rf"(?<!{mark}){mark}[ \t]*$")
    pieces: list[str] = []
    comments: list[str] = []
    start = 0
    for number, line in lines:
        if line.strip()[:1] in ("", "#"):
            if (line.strip() or not pieces) and not _DIRECTIVE.fullmatch(line):
                comments.append(line.strip())
            continue
        start = start if pieces else number
        piece, goes_on = continued.subn("", line)
        pieces.append(piece)
        if not goes_on:
            yield replace(_instruction(pieces, Origin(label, start), lines, escape), comments=tuple(comments))
            pieces, comments = [], []
    if "".join(pieces).strip():
        yield _instruction(pieces, Origin(label, start), lines, escape)


def _instruction(pieces: list[str], origin: Origin, lines: Iterator[tuple[int, str]], escape: str) -> Instruction:
    whole = "".join(pieces).rstrip()
    head = re.match(r"\s*(\S*)\s*", whole)
    assert head
    keyword, position = head[1].upper(), head.end()
    if keyword not in KEYWORDS:
        hint = f"is a {escape} missing on the line before? Otherwise, {suggest(keyword, map(str.lower, KEYWORDS))}"
        raise InputError(f"unknown instruction {head[1][:40]!r} ({origin})", hint)
    flags = []
    while keyword in ("ADD", "COPY", "FROM", "HEALTHCHECK", "RUN") and (flag := _FLAG.match(whole, position)):
        flags.append((flag[1].lower(), flag[2] or ""))
        position = flag.end()
    kept, end = [], 0
    for piece in pieces:
        begin, end = end, end + len(piece)
        kept.append(whole[max(begin, position) : end])
    text = "".join(kept)
    if not text:
        raise InputError(f"{keyword} has no arguments ({origin})", "add them, or remove the line")
    takes_heredocs = keyword in ("RUN", "COPY", "ADD", "ONBUILD") and not text.startswith('["')
    heredocs = tuple(_heredocs(text, lines, origin, escape)) if takes_heredocs else ()
    return Instruction(keyword, tuple(flags), tuple(filter(None, kept)), origin, heredocs)


def _heredocs(text: str, lines: Iterator[tuple[int, str]], origin: Origin, escape: str) -> Iterator[Heredoc]:
    words = split_words(re.sub(r"\$\(\(.*?\)\)", "", text), escape)  # a shift in arithmetic opens nothing
    for word, following in zip(words, [*words[1:], ""], strict=False):
        opener = f"{word} {following}" if word in ("<<", "<<-") else word
        if not (found := _HEREDOC.fullmatch(opener)):
            continue
        name = re.sub(r"""["'\\]""", "", found[2])
        raw, content = [], []
        for _, line in lines:
            raw.append(f"{line}\n")
            line = line.lstrip("\t") if found[1] else line
            if line == name:
                break
            content.append(f"{line}\n")
        else:
            message = f"the here-document {name} never ends ({origin})"
            raise InputError(message, f"end it with a line that holds only {name}")
        yield Heredoc(opener, name, "".join(raw), "".join(content), expands=name == found[2])
