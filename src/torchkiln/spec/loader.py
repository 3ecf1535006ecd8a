"""Reading a spec file of any kind. Its content tells the kind; its name is only a last resort."""

import re
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.errors import InputError
from torchkiln.files import fingerprint, sha256_file, tree_digest
from torchkiln.net.urls import refuse_secret_query, storable
from torchkiln.spec.model import Address, Document, PipItem, Spec
from torchkiln.spec.readers import conda_list, environment_yml, local_project, requirements_txt
from torchkiln.spec.readers.context import Reading, Source
from torchkiln.spec.rewrite import rewrite

_TOML = re.compile(r"^[ \t]*\[+ *(project|tool\.|build-system|dependency-groups)", re.MULTILINE)
_YAML = re.compile(r"^[ \t{\"']*(dependencies|channels|name|package)[\"' ]*:", re.MULTILINE | re.IGNORECASE)


def load_spec(root: Path, path: Path, extras: Sequence[str] = (), groups: Sequence[str] = ()) -> Spec:
    reading = Reading(root)
    with reading.open(path) as source:
        _read(reading, source, extras, groups)
    with_address: list[Address | PipItem] = [*reading.document.addresses, *reading.document.pip]
    for each in with_address:
        refuse_secret_query(each.url, each.origin)
    spec = rewrite(reading.document)
    spec.label = source.label
    spec.digest = _digest(root, reading.document)
    return spec


def _read(reading: Reading, source: Source, extras: Sequence[str], groups: Sequence[str]) -> None:
    text = source.text
    if not text.strip():  # as a failed export leaves it
        raise InputError(f"{source.label} is empty", "list your packages in it, or name another file with --spec")
    if _TOML.search(text):
        item = PipItem("", "", source.at(), tuple(map(canonicalize_name, extras)))
        local_project.read_project(reading, source, item, groups, requirements_txt.read)
        return
    if extras or groups:
        message = f"--extra and --group need a pyproject.toml, and {source.label} is not one"
        raise InputError(message, "add --spec pyproject.toml")
    if _YAML.search(text) or (source.path.suffix in (".yml", ".yaml") and re.search(r"(?m):( |$)|^ *- ", text)):
        environment_yml.read(reading, source)
    elif conda_list.recognizes(text):
        conda_list.read(reading, source)
    else:
        requirements_txt.read(reading, source)


def _digest(root: Path, document: Document) -> str:
    """A hash of what was read, before any rule applies, so that new rules do not make locks stale."""
    local = [root / item.url for item in document.pip if item.url.startswith(".")]
    return fingerprint(
        {
            "addresses": [[each.kind, storable(each.url), each.only] for each in document.addresses],
            "conda": sorted(
                [item.channel and storable(item.channel), str(item), item.build] for item in document.conda
            ),
            "pip": sorted(storable(str(item)) for item in document.pip),
            "constraints": sorted(map(str, document.constraints)),
            "python": sorted(pin.ranges for pin in document.python),
            "local": sorted(tree_digest(path) if path.is_dir() else sha256_file(path) for path in local),
        }
    )
