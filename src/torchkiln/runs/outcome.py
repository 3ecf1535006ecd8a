"""What the machine that did a run wrote down about it. runtime/record.sh writes these files, one fact on each line."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln.system.errors import InputError, NewerFormat
from torchkiln.system.files import parse_checksum_line

SUFFIX = ".outcome"
NOT_STARTED = "NOT_STARTED"
_FORMAT = 1


@dataclass(frozen=True)
class Outcome:
    facts: dict[str, list[str]] = field(default_factory=dict)
    """This has each line's text, by its first word. A job that was requeued states most facts again."""

    def last(self, name: str) -> str:
        return self.facts.get(name, [""])[-1]

    def pairs(self, name: str) -> dict[str, str]:
        """Return the facts that are written as NAME=VALUE."""
        return dict(line.partition("=")[::2] for line in self.facts.get(name, ()))

    def checksums(self, name: str) -> dict[str, str]:
        """Return the facts that are lines of sha256sum's, as digests by their paths."""
        return dict(filter(None, map(parse_checksum_line, self.facts.get(name, ()))))

    @property
    def state(self) -> str:
        return self.last("state") or NOT_STARTED

    @property
    def exit_code(self) -> int | None:
        return int(code) if (code := self.last("code")).isdecimal() else None

    @property
    def span(self) -> tuple[int, int] | None:
        """Return when the run started and ended, if it recorded both."""
        started, ended = self.facts.get("started", [""])[0], self.last("ended")
        return (int(started), int(ended)) if started.isdecimal() and ended.isdecimal() else None

    @property
    def seconds(self) -> int | None:
        return self.span[1] - self.span[0] if self.span else None

    def overlaps(self, other: "Outcome") -> bool:
        return bool(self.span and other.span and self.span[0] <= other.span[1] and other.span[0] <= self.span[1])

    @property
    def has_outputs(self) -> bool:
        """Return whether the run lived to hash its outputs."""
        return "hashed" in self.facts


def read_outcome(path: Path | str, *, with_outputs: bool = True) -> Outcome:
    """Read an outcome. A run that has not started has an empty one."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a listing reads thousands, and Path is slow)
            text = os.fsdecode(file.read())
    except FileNotFoundError:
        return Outcome()
    if text and not text.startswith(f"format {_FORMAT}\n"):
        if newer := re.match(r"format ([2-9]|\d\d+)\n", text):
            message = f"{path} has format {newer[1]}; this torchkiln reads formats up to {_FORMAT}"
            raise NewerFormat(message, "upgrade torchkiln")
        raise InputError(f"{path} is damaged: it has no format number", "restore it, or delete it")
    facts = defaultdict(list)
    for line in (text if with_outputs else text.partition("\nwrote ")[0]).split("\n"):
        name, _, value = line.partition(" ")
        facts[name].append(value)
    return Outcome(dict(facts))
