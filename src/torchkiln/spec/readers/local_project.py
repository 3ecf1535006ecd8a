"""Requirements that point at the user's disk: the project itself, a folder to build, or a file."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.catalog.flavors import CORE
from torchkiln.spec.model import Note, PipItem
from torchkiln.spec.pip_syntax import parse_requirement, wheel_identity
from torchkiln.spec.readers import pyproject_toml
from torchkiln.spec.readers.context import ReadContext, Source, path_of
from torchkiln.spec.readers.setup_files import compiles, declared_by_setup
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, line_of, read_text

ReadRequirements = Callable[[ReadContext, Source], None]

_COMPILED = "build them in its folder, with the image: torchkiln run -- python setup.py build_ext --inplace"
_CONDA_BUILD = re.compile(r"/(conda-bld|croot|feedstock_root|rattler-build\w*|AppleInternal)/|_\d+/work\b|_\d{13}/")


def add_absent_working_copy(context: ReadContext, name: str, origin: Origin) -> None:
    """Refuse a freeze's working copy on another machine, unless it has the name of the project's own folder."""
    if canonicalize_name(Path(name).name) == canonicalize_name(context.root.name):
        context.document.notes.append(Note("dropped", name, "it is this project on another machine", origin))
    else:
        hint = "give its folder or its git address there, or remove the line"
        context.document.refuse(f"{name} is a working copy on another machine ({origin})", hint)


def add(context: ReadContext, item: PipItem, folder: Path, read_requirements: ReadRequirements) -> None:
    """Add a requirement to the document, first working out what a path in it stands for."""
    document = context.document
    if not item.url or re.match(r"(?!file:)[a-z][a-z0-9+]*://|git\+|\$\{", item.url, re.IGNORECASE):
        document.pip.append(item)
        return
    # pip starts at the current folder, and conda at that of the file.
    places = [path_of(item.url.partition("#")[0], start) for start in (folder, context.root)]
    path = next(filter(_is_package, places), places[0])
    exists = os.path.exists(path)  # noqa: PTH110 (Path.exists raises on a name that is too long)
    holds_the_spec = context.root.is_relative_to(path) or path == folder
    if not exists and item.editable and item.url.startswith(("/", "file:")):
        add_absent_working_copy(context, item.url, item.origin)
    elif not exists:
        document.pip.append(_from_a_freeze(context, item))
    elif holds_the_spec or (path.is_dir() and item.editable and not compiles(path)):
        add_dependencies(context, item, path, read_requirements)
        document.editable.append(path)
        if compiles(path):
            document.notes.append(Note("left out", f"the compiled parts of {item.url}", _COMPILED, item.origin))
    else:
        document.pip.append(replace(item, url=context.stored_path(path)))


def _is_package(path: Path) -> bool:
    files = (path, *(path / name for name in ("pyproject.toml", "setup.py", "setup.cfg")))
    return any(map(os.path.isfile, files))


def _from_a_freeze(context: ReadContext, item: PipItem) -> PipItem:
    """Return the item without the folder that it was once built in, which `pip freeze` names under conda."""
    if not (item.name and item.url.startswith(("file:", "/"))):
        hint = "correct the path; for a git submodule, run `git submodule update --init`"
        raise InputError(f"{item.url} does not exist ({item.origin})", hint)
    if not (_CONDA_BUILD.search(item.url) or item.name in CORE):
        hint = f"correct the path; if the public package is meant, write only {item.name}"
        raise InputError(f"{item.name} is to come from {item.url}, which does not exist ({item.origin})", hint)
    wheel = wheel_identity(item.url)
    plain = replace(item, url="", editable=False, hashes=(), specifier=f"=={wheel[1]}" if wheel else "")
    why = "it was built on another machine; a version is kept where it named a wheel"
    context.document.notes.append(Note("dropped", f"the path of {plain}", why, item.origin))
    context.document.exported = True
    return plain


def add_dependencies(context: ReadContext, item: PipItem, path: Path, read_requirements: ReadRequirements) -> None:
    """Add what the package in a folder requires, with the item's extras."""
    pyproject = path / "pyproject.toml"
    if not pyproject.is_file():
        add_from_setup(context, item, path, read_requirements)
    elif not context.is_open(pyproject):
        with context.open(pyproject, item.origin) as source:
            read_project(context, source, item, (), read_requirements)


def read_project(
    context: ReadContext, source: Source, item: PipItem, groups: Sequence[str], read_requirements: ReadRequirements
) -> None:
    """Read a pyproject.toml with the item's extras, and the setup files beside it if it leaves the rest to them."""
    declares = pyproject_toml.declares_dependencies(source)
    pyproject_toml.read(context, source, item.extras if declares else (), groups, read_requirements, add)
    if not declares:
        add_from_setup(context, item, source.path.parent, read_requirements)


def is_setup_file(source: Source) -> bool:
    return bool(
        re.search(r"(?m)^\[(metadata|options)\]|^\s*(from|import) (setuptools|distutils|skbuild)\b", source.text)
    )


def add_from_setup(context: ReadContext, item: PipItem, folder: Path, read_requirements: ReadRequirements) -> None:
    declared = declared_by_setup(folder)
    if declared is None:
        message = f"no pyproject.toml, setup.py or setup.cfg declares dependencies there ({item.origin})"
        raise InputError(message, "list them in a requirements.txt, or under [project] in pyproject.toml")
    origin = Origin(context.label(declared.file))
    texts = {path: read_text(path, context.label(path)) for path in (declared.file, *declared.read_files)}
    context.opened += texts
    lines = declared.requires(item.extras)
    # A requirements file's own reader knows its indexes and hashes too.
    for path in (path for path in declared.listings if not context.is_open(path)):
        for line in (line for line in declared.listings[path] if line in lines):
            lines.remove(line)
        if path not in context.settled:
            with context.open(path) as listing:
                read_requirements(context, listing)
    for line in lines:
        places = (Origin(context.label(path), line_of(text, re.escape(line))) for path, text in texts.items())
        context.document.pip.append(parse_requirement(line, next((each for each in places if each.line), origin)))
        context.document.only_in_wider_digest += context.document.pip[-1:] if line in declared.indirect else []
    if declared.is_computed or not set(item.extras) <= declared.extras_require.keys():
        context.unread.append(Origin(origin.file, line_of(texts[declared.file], "install_requires|extras_require")))
    if not (declared.complete and set(item.extras) <= declared.extras_require.keys()):
        why = "it computes its dependencies and is not run; list any that are missing yourself"
        context.document.notes.append(Note("read", f"only part of {origin}", why, item.origin))
