"""Remembering --base, so that building again does not drop it."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.system.errors import InputError
from torchkiln.system.files import write_atomic
from torchkiln.system.records import Record, read_record

BUILTIN = "none"
"""As the value of --base, this goes back to the built-in base."""


class BaseChoice(Record):
    base: str
    build_args: tuple[str, ...]
    """Only the names are kept, since a value may be a token."""


def as_from_the_root(project: Project, given: str) -> str:
    """Return a --base that was typed in a subfolder as it would be typed at the top."""
    kind, written = re.findall(r"(?s)^((?:docker|oci)-archive:(?://)?)?(.*)", given)[0]
    is_a_path = written.startswith(".") or (written and os.path.exists(project.cwd / written))  # noqa: PTH110
    return f"{kind}{project.subfolder / written}" if is_a_path and project.subfolder.parts else given


def choose_base(project: Project, image: Path, given: str, build_args: Mapping[str, str]) -> str:
    """Return the base that was given, or else the one that the image at this short name was built on."""
    if given or not (_file(image).exists() and image.exists()):
        return "" if given == BUILTIN else given
    last = read_record(BaseChoice, _file(image), project.label(_file(image)), "delete it, and give --base")
    if missing := [name for name in last.build_args if name not in build_args]:
        message = f"{project.label(image)} was built on {last.base} with --build-arg for {', '.join(missing)}"
        raise InputError(message, f"give that again, or name a base: --base {BUILTIN} is the built-in one")
    project.reporter.note(f"base: {last.base}, as {project.label(image)} has; --base {BUILTIN} drops it")
    return last.base


def remember_base(image: Path, base: str, build_args: Mapping[str, str]) -> None:
    if base:
        write_atomic(_file(image), BaseChoice(base=base, build_args=tuple(build_args)).to_json())
    else:
        _file(image).unlink(missing_ok=True)


def _file(image: Path) -> Path:
    return image.with_name(f".{image.name}.base.json")
