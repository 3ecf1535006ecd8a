"""What a project declares besides its spec's own lines: the default groups, and its own package's requirements."""

import re
from dataclasses import replace
from pathlib import Path

from torchkiln.spec.conda_syntax import conda_range, parse_conda
from torchkiln.spec.model import NO_DEFAULT_GROUPS, Document, Note, PipItem
from torchkiln.spec.pip_syntax import parse_python_range, parse_requirement
from torchkiln.spec.readers import local_project, poetry, pyproject_toml, requirements_txt
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.spec.readers.pipfile import add_requirement
from torchkiln.spec.readers.setup_files import declared_by_setup
from torchkiln.spec.rules import pypi_name
from torchkiln.system.assets import is_torchkilns_own_clone
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, line_of, parse_toml, read_text

PACKAGE_FILES = ("pyproject.toml", "setup.py", "setup.cfg")


def read_further(context: ReadContext, source: Source, *, is_pyproject: bool) -> Document:
    """Add all of that to the context's document, and return what was not there yet."""
    document = context.document
    apart = ReadContext(context.root, Document(document.platform), settled=context.opened)
    try:
        if is_pyproject:
            _read_conda_lock_table(apart, source)
            _read_default_groups(apart, context, source)
        is_read = any(path.parent == context.root and path.name in PACKAGE_FILES for path in context.opened)
        if not is_read and _is_installed(context.root):
            _read_own_package(apart, document)
        _read_setup_conditions(
            apart, [path.parent for path in context.opened + apart.opened if path.name in PACKAGE_FILES]
        )
    except InputError as error:
        document.refusals.append(error)
    if (options := source.path.with_name("uv.toml")).is_file():
        with apart.open(options) as file:
            pyproject_toml.read(apart, file, (), (), requirements_txt.read, local_project.add)
    new = _merge(apart.document, document)
    # A file that adds nothing must not move the cutoff date.
    context.opened += [path for path in apart.opened if new != Document() or path == options]
    return new


def _read_default_groups(apart: ReadContext, context: ReadContext, source: Source) -> None:
    if NO_DEFAULT_GROUPS not in context.groups and (groups := pyproject_toml.default_groups(source)):
        extras = context.extras if pyproject_toml.declares_dependencies(source) else ()
        with apart.open(source.path):
            chosen = [*context.groups, *groups]
            pyproject_toml.read(apart, source, extras, chosen, requirements_txt.read, local_project.add)
        why = "it is a default group, which --no-default-groups leaves out"
        apart.document.notes += [
            Note("added", f"the group {name}", why) for name in groups if name not in context.groups
        ]


def _read_setup_conditions(apart: ReadContext, folders: list[Path]) -> None:
    """Read python_requires, and the requirements that old files list under a marker, as if that were an extra."""
    for declared in filter(None, map(declared_by_setup, dict.fromkeys(folders))):
        label = apart.label(declared.file)
        text = read_text(declared.file, label)
        if declared.python_requires:
            origin = Origin(label, line_of(text, "(?i)python.requires"))
            apart.document.python.append(parse_python_range(declared.python_requires, origin))
        for key, lines in declared.extras_require.items():
            for line in lines if key.startswith(":") else ():
                origin = Origin(label, line_of(text, re.escape(line)))
                apart.document.pip.append(parse_requirement(f"{line} ; {key[1:]}", origin))


def _is_installed(root: Path) -> bool:
    """Return whether the project has a package at its top, which every build installs."""
    pyproject = root / "pyproject.toml"
    text = read_text(pyproject, pyproject.name) if pyproject.is_file() else ""
    if is_torchkilns_own_clone(root) or re.search(r"(?m)^[\w. ]*\bpackage(-mode)? *= *false", text):
        return False
    declares = pyproject_toml.declares_dependencies(Source(pyproject, pyproject.name, text))
    return declares or bool(declared_by_setup(root))


def _read_own_package(apart: ReadContext, spec: Document) -> None:
    """Read the own package's requirements. One that the spec takes from conda or an address stays there."""
    own = apart.document
    local_project.add_dependencies(apart, PipItem("", "", Origin("pyproject.toml")), apart.root, requirements_txt.read)
    by_address, on_conda = {item.name for item in spec.pip if item.url}, {pypi_name(item.name) for item in spec.conda}
    on_conda |= {"opencv-python"} if "opencv-python-headless" in on_conda else set()
    own.constraints += [replace(i, extras=()) for i in own.pip if i.name in on_conda and i.specifier and not i.url]
    own.pip = [item for item in own.pip if item.name not in by_address and (item.url or item.name not in on_conda)]
    listed = {item.name for item in spec.pip}
    why = "the project's own package requires it"
    own.notes += [Note("added", item.name, why, item.origin) for item in own.pip if item.name not in listed]


def _read_conda_lock_table(apart: ReadContext, source: Source) -> None:
    with source.expecting('a conda package is written as ffmpeg = ">=6"'):
        table = parse_toml(source.text, source.label).get("tool", {}).get("conda-lock", {})
        for name, entry in table.get("dependencies", {}).items():
            if isinstance(entry, str):
                text = f"{name} {conda_range(poetry.ranges(entry)[-1])}"
                apart.document.conda.append(parse_conda(text, source.at_key(name)))
            else:
                add_requirement(apart, source, name, entry)


def _merge(more: Document, document: Document) -> Document:
    """Add to the document what it lacks of another, and return that part."""
    pip, constraints = ({str(item) for item in items} for items in (document.pip, document.constraints))
    pythons = [pin.ranges for pin in document.python]
    new = Document(
        conda=more.conda,
        pip=[item for item in more.pip if str(item) not in pip],
        constraints=[item for item in more.constraints if str(item) not in constraints],
        python=[pin for pin in more.python if pin.ranges not in pythons],
    )
    for name in ("conda", "pip", "constraints", "python"):
        getattr(document, name).extend(getattr(new, name))
    for name in ("addresses", "routes", "editable", "notes", "refusals"):
        getattr(document, name).extend([each for each in getattr(more, name) if each not in getattr(document, name)])
    for name in ("without_pypi", "exclude_newer", "no_binary", "only_binary"):
        setattr(document, name, getattr(document, name) or getattr(more, name))
    return new
