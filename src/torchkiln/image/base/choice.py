"""Which base a build is for: the one that was given, or else the one that the lock records."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from torchkiln.image.outputs.image import Image
from torchkiln.lock.model import BaseChoice, Lock
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError, KilnError
from torchkiln.system.records import Record, read_record

BUILTIN = "none"
"""As the value of --base, this goes back to the built-in base."""


class _ChoiceBesideImage(Record, BaseChoice):
    """Earlier releases kept the choice in out/. The next build moves it into the lock."""


def choose_base(
    project: Project, lock: Lock | None, output: type[Image], current: Path, given: str, build_args: Mapping[str, str]
) -> BaseChoice | None:
    """Return the base that --base, the setting or the lock names, in that order. The built-in base is None."""
    if given := _from_the_root(project, given) or project.settings.base:
        return None if given == BUILTIN else BaseChoice(base=given, build_args=tuple(build_args))
    choice, label, file = lock.record.base if lock else None, project.label(current), choice_file(current)
    if not choice and file.exists() and current.exists():
        kept = read_record(_ChoiceBesideImage, file, project.label(file), "delete it, and give --base")
        choice = BaseChoice(base=kept.base, build_args=kept.build_args)
    if not choice:
        if dropped := _base_of(output, current):
            message = f"{label} has the base {dropped}, which neither the lock nor a setting names"
            raise InputError(message, f"give --base again to keep it, or --base {BUILTIN} to drop it")
        return None
    if missing := [name for name in choice.build_args if name not in build_args]:
        message = f"{label} is built on {choice.base} with --build-arg for {', '.join(missing)}"
        raise InputError(message, f"give that again, or name a base: --base {BUILTIN} is the built-in one")
    project.reporter.note(f"base: {choice.base}, as was last chosen; --base {BUILTIN} drops it")
    return choice


def choice_file(image: Path) -> Path:
    return image.with_name(f".{image.name}.base.json")


def _base_of(output: type[Image], path: Path) -> str | None:
    with suppress(KilnError):  # a damaged image is about to be replaced
        return manifest.base if (manifest := output.open(path).manifest) else None
    return None


def _from_the_root(project: Project, given: str) -> str:
    """Return --base with a path inside the project made relative to its top, so that it holds in any clone."""
    kind, written = re.findall(r"(?s)^((?:docker|oci)-archive:(?://)?)?(.*)", given)[0]
    if not (written.startswith(".") or (written and os.path.exists(project.cwd / written))):  # noqa: PTH110
        return given
    path = project.cwd / written
    return f"{kind}./{path.relative_to(project.root)}" if path.is_relative_to(project.root) else given
