"""Remembering --base, so that building again does not drop it."""

from collections.abc import Mapping
from pathlib import Path

from torchkiln.errors import InputError
from torchkiln.files import write_atomic
from torchkiln.project import Project
from torchkiln.records import Record, read_record

BUILTIN = "none"
"""As the value of --base, this goes back to the built-in base."""


class BaseChoice(Record):
    base: str
    build_args: tuple[str, ...]
    """Only the names are kept, since a value may be a token."""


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
