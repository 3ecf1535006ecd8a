"""The failures that a user can meet. Each class owns its exit code."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

NO_NAMESPACES = re.compile(r"user namespace|max_user_namespaces|No setuid installation|uid_map")
"""This matches what Apptainer says on a host that blocks user namespaces."""


class KilnError(Exception):
    """What happened and where (`message`), what to do (`hint`), and a tool's own words (`detail`)."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "", detail: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.detail = detail


class UsageError(KilnError):
    exit_code = 1


class InputError(KilnError):
    exit_code = 2


class Unsatisfiable(InputError):
    """No set of packages meets the pins."""


class NotLocked(InputError):
    """A lock has no package of that name."""


class NewerFormat(InputError):
    """A stored file comes from a later torchkiln."""


class Unavailable(KilnError):
    """A tool or a package source cannot be had."""

    exit_code = 3


class ToolFailed(KilnError):
    exit_code = 4


class StaleLock(KilnError):
    exit_code = 5


class DeviceError(KilnError):
    exit_code = 6


class Mismatch(KilnError):
    """A regression, or a rebuilt image that differs."""

    exit_code = 7


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a hint that lists the choices, led by the nearest one."""
    known = list(choices)
    nearest = get_close_matches(word.lower(), known, n=1)
    lead = f"did you mean {nearest[0]}? The" if nearest else "the"
    return f"{lead} choices are {', '.join(known)}"
