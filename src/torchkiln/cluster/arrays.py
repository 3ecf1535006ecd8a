"""The indices of a job array, as Slurm writes them: 0-9%2 or 0,6,16-32:4."""

import re
from collections.abc import Iterable
from itertools import groupby

from torchkiln.system.errors import InputError

_MOST_TASKS = 100_000
_RANGE = r"([0-9]{1,7})(?:-([0-9]{1,7})(?::([1-9][0-9]{0,6}))?)?"


def parse_indices(text: str) -> tuple[int, ...]:
    is_well_formed = re.fullmatch(rf"{_RANGE}(,{_RANGE})*(%[1-9][0-9]{{0,6}})?", text)
    parts = re.findall(_RANGE, text.partition("%")[0])
    ranges = [range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in parts]
    if not (is_well_formed and all(ranges)):
        raise InputError(f"--array cannot be {text!r}", "write it as 0-9, 1,4,7 or 0-99%4, which runs four at a time")
    if sum(map(len, ranges)) > _MOST_TASKS:
        raise InputError(f"--array {text} has over {_MOST_TASKS} tasks", "let each task do more of the work")
    return tuple(sorted({index for each in ranges for index in each}))


def format_indices(indices: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(indices)), key=lambda pair: pair[1] - pair[0])
    spans = [[index for _, index in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
