"""The values that a user gives to a build, and which of them must not be written down."""

import os
import re
from collections.abc import Sequence

from torchkiln.net.urls import redact
from torchkiln.project.request import parse_assignments

SECRET_PREFIX = "BUILD_ARG_"
"""A definition reads a secret build argument from the variable that has this before the argument's name."""

_SECRET_NAME = re.compile(
    r"(?i)(token|secret|passw(or)?d|passphrase|credential|apikey)s?(?![a-z])|(?<![a-z])(auth|key|pass|pat|pwd)(?![a-z])"
)
_SWITCH = re.compile(r"(?i)[01]?|true|false|on|off|yes|no")
# A login before any host, or a token of Hugging Face, GitHub, GitLab, PyPI, OpenAI or AWS.
_SECRET_TEXT = re.compile(
    r"[^\s/:@=]+:[^\s/@]+@(?!sha256:)|\b(hf_|gh[opsu]_|github_pat_|glpat-|pypi-|sk-|AKIA)[\w-]{16,}"
)


def parse_build_args(words: Sequence[str]) -> dict[str, str]:
    """Return each --build-arg by its name. As in Docker, a bare NAME takes its value from the environment."""
    return parse_assignments("--build-arg", [f"{w}={os.environ[w]}" if w in os.environ else w for w in words])


def masked(name: str, value: str) -> str:
    """Return a variable's value with stars in place of whatever may be secret."""
    if _SECRET_NAME.search(name) and not _SWITCH.fullmatch(value):
        return "***"
    return _SECRET_TEXT.sub("***", redact(value))


def may_be_secret(name: str, value: str) -> bool:
    return masked(name, value) != value
