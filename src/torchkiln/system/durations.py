"""Lengths of time, as Slurm writes them."""

import re

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
# What the numbers mean, by whether days are given and by how many follow.
_FIELDS = {(False, 1): "m", (False, 2): "ms", (False, 3): "hms", (True, 1): "h", (True, 2): "hm", (True, 3): "hms"}
ADVICE = "write it as 2:00:00, 1-12:00:00, 90m or 2h"


def parse_duration(text: str) -> int:
    """Return a duration in seconds. As in Slurm, 30 is minutes and 2:30 is minutes and seconds."""
    text = text.strip().lower()
    if found := re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,7}(?::[0-9]{1,7}){0,2})", text):
        numbers = found[2].split(":")
        parts = [(found[1] or "0", "d"), *zip(numbers, _FIELDS[found[1] is not None, len(numbers)], strict=True)]
    elif re.fullmatch(r"([0-9]{1,7}(\.[0-9]+)?[dhms])+", text):
        parts = re.findall(r"([0-9.]+)([dhms])", text)
    else:
        raise ValueError(ADVICE)
    if seconds := round(sum(float(number) * _UNITS[unit] for number, unit in parts)):
        return seconds
    raise ValueError(ADVICE)


def format_duration(seconds: int) -> str:
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
