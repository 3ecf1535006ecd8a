"""Python stacks: reading faulthandler's, finding the user's line in one, and showing those of many ranks."""

from __future__ import annotations

import re
from typing import Iterable, Sequence

from .record import Frame, Rank, Stack, Task
from .wording import numbered

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib/python3\.\d+t?/|^<frozen ")


def parse_dump(text: str) -> Stack:
    """Return the frames of one thread in a dump of faulthandler's, which lists the innermost first."""
    found = re.findall(r'File "(.*?)", line (\d+) in (\S+)', text)
    return [(_unescaped(file), int(line), function) for file, line, function in reversed(found)]


def _unescaped(name: str) -> str:
    return re.sub(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4}))", lambda found: chr(int(found[1] or found[2], 16)), name)


def own_frame(stack: Stack) -> Frame | None:
    """Return the innermost frame of the user's own code, or else the innermost of all."""
    return next((frame for frame in reversed(stack) if not _LIBRARY.search(frame[0])), stack[-1] if stack else None)


def place(stack: Stack) -> str:
    frame = own_frame(stack)
    return "{}:{} in {}".format(*frame) if frame else "an unknown line"


def details(stack: Stack) -> dict[str, object]:
    """Return the user's line as the fields of a finding."""
    return dict(zip(("file", "line", "function"), own_frame(stack) or (None, None, None)))


def folded(ranks: Iterable[Rank]) -> list[list[Rank]]:
    """Group the ranks whose stacks are equal. The smallest group comes first, since it is the one to look at."""
    groups: dict[tuple[Frame, ...], list[Rank]] = {}
    for rank in sorted(ranks, key=lambda rank: rank.number):
        groups.setdefault(tuple(rank.stack), []).append(rank)
    return sorted(groups.values(), key=len)


def named(ranks: Iterable[Rank]) -> str:
    return numbered("rank", (rank.number for rank in ranks))


def last_ranks(tasks: Sequence[Task], *, running: bool) -> list[Rank]:
    """Return the ranks as they are, or as they were when the job was told to stop."""
    if running:
        return [rank for task in tasks for rank in task.ranks if not (rank.ended or task.ended)]
    ranks: list[Rank] = []
    for task in tasks:
        still = task.standstill
        ranks += still.ranks if still and still.end > (task.terminated or task.seen) - 5 else task.ranks
    return ranks


def stack_lines(ranks: Iterable[Rank]) -> list[str]:
    lines = []
    for group in folded(ranks):
        lines.append(f"stack of {named(group)} (most recent call last):")
        lines += ['  File "{}", line {}, in {}'.format(*frame) for frame in group[0].stack]
    return lines
