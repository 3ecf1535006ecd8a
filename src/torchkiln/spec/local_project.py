"""Requirements that point at the user's disk: the project itself, a folder to build, or a file."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from torchkiln.errors import InputError
from torchkiln.spec import pyproject_toml
from torchkiln.spec.model import Note, PipItem
from torchkiln.spec.pip_syntax import parse_requirement, wheel_identity
from torchkiln.spec.reading import Reading, Source
from torchkiln.spec.setup_files import declared_by_setup
from torchkiln.text import Origin

ReadRequirements = Callable[[Reading, Source], None]

_EDITABLE = (
    "an image is read-only, so only its dependencies are installed; "
    "run from its folder, or pass --env PYTHONPATH=FOLDER to apptainer"
)


def path_of(address: str, folder: Path) -> Path:
    if address.startswith("file:"):
        address = unquote(re.sub(r"^file:(//(localhost)?(?=/))?", "", address))
    return Path(os.path.normpath(folder / os.path.expanduser(address.replace("\\", "/"))))  # noqa: PTH111


def stored_path(reading: Reading, path: Path) -> str:
    label = reading.label(path)
    return label if label.startswith("../") else f"./{label}"


def add(reading: Reading, item: PipItem, folder: Path, read_requirements: ReadRequirements) -> None:
    """Add a requirement to the document, first working out what a path in it stands for."""
    document = reading.document
    if not item.url or re.match(r"(?!file:)[a-z][a-z0-9+]*://|git\+|\$\{", item.url, re.IGNORECASE):
        document.pip.append(item)
        return
    path = path_of(item.url.partition("#")[0], folder)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        document.pip.append(_from_a_freeze(reading, item))
    elif path.is_dir() and (item.editable or reading.root.is_relative_to(path) or path == folder):
        if not reading.is_open(path / "pyproject.toml"):
            _add_dependencies(reading, item, path, read_requirements)
        document.notes.append(Note("dropped", f"the install of {item.url}", _EDITABLE, item.origin))
    else:
        document.pip.append(replace(item, url=stored_path(reading, path), editable=False))


def _from_a_freeze(reading: Reading, item: PipItem) -> PipItem:
    """`pip freeze` in a conda environment names the folders that the packages were once built in."""
    if not (item.name and item.url.startswith(("file:", "/"))):
        hint = "correct the path; for a git submodule, run `git submodule update --init`"
        raise InputError(f"{item.url} does not exist ({item.origin})", hint)
    wheel = wheel_identity(item.url)
    plain = replace(item, url="", editable=False, specifier=f"=={wheel[1]}" if wheel else "")
    why = "it is from another machine; a version is kept where it named a wheel"
    reading.document.notes.append(Note("dropped", f"the path of {plain}", why, item.origin))
    reading.document.exported = True
    return plain


def _add_dependencies(reading: Reading, item: PipItem, path: Path, read_requirements: ReadRequirements) -> None:
    if (path / "pyproject.toml").is_file():
        with reading.open(path / "pyproject.toml", item.origin) as source:
            if pyproject_toml.declares_dependencies(source):
                pyproject_toml.read(reading, source, item.extras, (), read_requirements, add)
                return
    add_from_setup(reading, item, path)


def add_from_setup(reading: Reading, item: PipItem, folder: Path) -> None:
    declared = declared_by_setup(folder)
    if declared is None:
        message = f"no pyproject.toml, setup.py or setup.cfg declares dependencies there ({item.origin})"
        raise InputError(message, "list them in a requirements.txt, or under [project] in pyproject.toml")
    origin = Origin(reading.label(declared.file))
    reading.document.pip += [parse_requirement(line, origin) for line in declared.requires(item.extras)]
    if not declared.complete:
        why = "it computes its dependencies and is not run; list any that are missing yourself"
        reading.document.notes.append(Note("read", f"only part of {origin}", why, item.origin))
