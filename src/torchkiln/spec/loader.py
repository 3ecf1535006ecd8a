"""Reading a spec file of any kind. Its content tells the kind; its name is only a last resort."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.catalog.platforms import DEFAULT_PLATFORM, Platform
from torchkiln.net.urls import strip_credentials
from torchkiln.project.settings import Entry
from torchkiln.spec.conda_syntax import parse_conda
from torchkiln.spec.model import Document, PipItem, Spec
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


READERS: list[tuple[Callable[[Source], bool], Reader]] = [
    (foreign_locks.recognizes, foreign_locks.read),
    (pipfile.recognizes, pipfile.read),
    (pixi.recognizes, pixi.read),
    (local_project.is_setup_file, local_project.read_setup_file),
    (pyproject_toml.recognizes, _read_pyproject),
    (environment_yml.recognizes, environment_yml.read),
    (conda_list.recognizes, conda_list.read),
    (lambda source: True, requirements_txt.read),
]
"""The first format that recognizes a file reads it."""
_WITH_EXTRAS = (_read_pyproject, local_project.read_setup_file)
_WITH_GROUPS = (_read_pyproject, pipfile.read, pixi.read)


def load_spec(
    root: Path,
    path: Path,
    extras: Sequence[str] = (),
    groups: Sequence[str] = (),
    platform: Platform = DEFAULT_PLATFORM,
    conda: Sequence[Entry] = (),
) -> Spec:
    """Read a spec file. `conda` has the packages of the setting of that name, which count as the spec's own."""
    context = ReadContext(root, Document(platform), extras, groups)
    document = context.document
    with context.open(path) as source:
        _read(context, source)
        document.conda += [parse_conda(entry.text, entry.origin) for entry in conda]
        digest = _digest(root, document)
        read_neighbours(context, source)
    spec = rewrite(document)
    follow_locked_torch(spec)
    spec.label, spec.digest, spec.files = source.label, digest, tuple(context.opened)
    spec.lines = (*document.conda, *document.pip)
    beside = (
        [[each.name, each.version, each.url] for each in document.locked],
        [pin.ranges for pin in document.preferred],
    )
    spec.wider_digest = fingerprint([_lines(document), beside])
    return spec


def _read(context: ReadContext, source: Source) -> None:
    if not source.text.strip():  # as a failed export leaves it
        raise InputError(f"{source.label} is empty", "list your packages in it, or name another file with --spec")
    read = next(reader for recognizes, reader in READERS if recognizes(source))
    if (context.extras and read not in _WITH_EXTRAS) or (context.groups and read not in _WITH_GROUPS):
        message = f"--extra and --group need a pyproject.toml, and {source.label} is not one"
        raise InputError(message, "add --spec pyproject.toml")
    read(context, source)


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
