"""Reading a spec file of any kind. Its content tells the kind; its name is only a last resort."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.catalog.platforms import DEFAULT_PLATFORM, Platform
from torchkiln.net.urls import strip_credentials
from torchkiln.project.settings import Entry
from torchkiln.spec.conda_syntax import parse_conda
from torchkiln.spec.further import PACKAGE_FILES, read_further
from torchkiln.spec.model import NO_DEFAULT_GROUPS, Document, PipItem, Spec
from torchkiln.spec.neighbours import follow_locked_torch, read_neighbours
from torchkiln.spec.readers import (
    conda_list,
    environment_yml,
    foreign_locks,
    local_project,
    pipfile,
    pixi,
    pyproject_toml,
    requirements_txt,
)
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.spec.rewrite import rewrite
from torchkiln.system.errors import InputError
from torchkiln.system.files import fingerprint, sha256_file
from torchkiln.system.source_folders import source_digest

Reader = Callable[[ReadContext, Source], None]


def _read_pyproject(context: ReadContext, source: Source) -> None:
    item = PipItem("", "", source.at(), tuple(map(canonicalize_name, context.extras)))
    local_project.read_project(context, source, item, context.groups, requirements_txt.read)


def _read_setup_file(context: ReadContext, source: Source) -> None:
    item = PipItem("", "", source.at(), tuple(map(canonicalize_name, context.extras)))
    local_project.add_from_setup(context, item, source.path.parent, requirements_txt.read)


READERS: list[tuple[Callable[[Source], bool], Reader]] = [
    (foreign_locks.recognizes, foreign_locks.read),
    (pipfile.recognizes, pipfile.read),
    (pixi.recognizes, pixi.read),
    (local_project.is_setup_file, _read_setup_file),
    (pyproject_toml.recognizes, _read_pyproject),
    (environment_yml.recognizes, environment_yml.read),
    (conda_list.recognizes, conda_list.read),
    (lambda source: True, requirements_txt.read),
]
"""The first format that recognizes a file reads it."""
_WITH_EXTRAS = (_read_pyproject, _read_setup_file)
_WITH_GROUPS = (_read_pyproject, pipfile.read, pixi.read)


def load_spec(
    root: Path,
    path: Path,
    extras: Sequence[str] = (),
    groups: Sequence[str] = (),
    platform: Platform = DEFAULT_PLATFORM,
    conda: Sequence[Entry] = (),
    *,
    alone: bool = False,
) -> Spec:
    """Read a spec file. `conda` has the packages of the setting of that name, which count as the spec's own.

    With `alone`, the default groups and the requirements of the project's own package are left out.
    """
    context = ReadContext(root, Document(platform), extras, [name for name in groups if name != NO_DEFAULT_GROUPS])
    document = context.document
    with context.open(path) as source:
        read = _read(context, source)
        _refuse_unread_lists(context)
        document.conda += [parse_conda(entry.text, entry.origin) for entry in conda]
        digest = _digest(root, document)
        read_neighbours(context, source)
        commits = [(each, each.url if each.url.startswith("git+") else "") for each in document.locked]
        locked = [[each.name, each.version, commit] for each, commit in commits if each.version or commit]
        wider_digest = fingerprint([_lines(document), (locked, [pin.ranges for pin in document.preferred])])
        context.groups = groups
        further = Document() if alone else read_further(context, source, is_pyproject=read is _read_pyproject)
    spec = rewrite(document)
    follow_locked_torch(spec)
    spec.label, spec.files, spec.lines = (
        source.label,
        tuple(dict.fromkeys(context.opened)),
        (*document.conda, *document.pip),
    )
    spec.digest, spec.wider_digest, spec.further_digest = digest, wider_digest, _further_digest(root, document, further)
    origins = {(item.origin, item.specifier) for item in further.pip}
    spec.further_pip += [item for item in spec.pip if (item.origin, item.specifier) in origins]
    spec.further_conda = [item for item in spec.conda if item.origin in [each.origin for each in further.conda]]
    return spec


def _refuse_unread_lists(context: ReadContext) -> None:
    """Refuse a setup.py that computes its requirements, unless another file lists packages in its place."""
    document = context.document
    listed = [*(item.origin for item in document.conda), *(item.origin for item in document.pip)]
    has_a_list = context.opened[0].name not in PACKAGE_FILES and any(each.file not in PACKAGE_FILES for each in listed)
    for origin in () if has_a_list else context.unread:
        message = f"these requirements are computed, and torchkiln does not run a project's code ({origin})"
        document.refuse(message, "write them out as a list there, or list them in a requirements.txt")


def _read(context: ReadContext, source: Source) -> Reader:
    if not source.text.strip():  # as a failed export leaves it
        raise InputError(f"{source.label} is empty", "list your packages in it, or name another file with --spec")
    read = next(reader for recognizes, reader in READERS if recognizes(source))
    if (context.extras and read not in _WITH_EXTRAS) or (context.groups and read not in _WITH_GROUPS):
        message = f"--extra and --group need a pyproject.toml, and {source.label} is not one"
        raise InputError(message, "add --spec pyproject.toml")
    read(context, source)
    return read


def _further_digest(root: Path, document: Document, further: Document) -> str:
    options = [sorted(each) for each in (document.no_binary, document.only_binary, document.selectors.values())]
    is_empty = further == Document() and not any(options)
    return "" if is_empty else fingerprint([_digest(root, further), options])


def _digest(root: Path, document: Document) -> str:
    """Return a hash of what was read, before any rule applies, so that new rules do not make locks stale."""
    local = [root / item.url for item in document.pip if item.url.startswith(".")]
    document = replace(document, pip=[item for item in document.pip if item not in document.only_in_wider_digest])
    return fingerprint(
        _lines(document) | {"local": sorted(source_digest(p) if p.is_dir() else sha256_file(p) for p in local)}
    )


def _lines(document: Document) -> dict[str, object]:
    return {
        "addresses": [[each.kind, strip_credentials(each.url), each.only] for each in document.addresses],
        "conda": sorted(
            [item.channel and strip_credentials(item.channel), str(item), item.build] for item in document.conda
        ),
        "pip": sorted(strip_credentials(str(item)) for item in document.pip),
        "constraints": sorted(map(str, document.constraints)),
        "python": sorted(pin.ranges for pin in document.python),
    }
