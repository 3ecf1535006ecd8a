"""pixi.toml, and pixi's tables in a pyproject.toml. The default environment is read, with any --group as a feature."""

import re
from collections.abc import Iterator
from typing import Any

from packaging.utils import canonicalize_name

from torchkiln.spec.conda_syntax import parse_conda
from torchkiln.spec.model import Address, Note
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.spec.readers.pipfile import add_requirement
from torchkiln.spec.readers.tool_options import add_variable, read_install_options
from torchkiln.spec.rules import matches
from torchkiln.system.errors import InputError, suggest
from torchkiln.system.text import parse_toml

Table = dict[str, Any]


def recognizes(source: Source) -> bool:
    only_pixi = re.search(r"(?m)^[ \t]*\[(workspace|(pypi-)?dependencies|(feature|target)\.[^]]+)\]", source.text)
    return source.path.name == "pixi.toml" or (source.path.name != "pyproject.toml" and bool(only_pixi))


def read(context: ReadContext, source: Source) -> None:
    manifest = parse_toml(source.text, source.label)
    with source.expecting("see pixi's manual"):
        if unknown := [name for name in context.groups if name not in manifest.get("feature", {})]:
            raise InputError(
                f"{source.label} has no feature {unknown[0]!r}", suggest(unknown[0], manifest.get("feature", ()))
            )
    read_tables(context, source, manifest)


def read_tables(context: ReadContext, source: Source, manifest: Table) -> None:
    document = context.document
    with source.expecting('a package is written as numpy = ">=1.26"'):
        for table in _tables(context, manifest):
            for channel in table.get("channels", ()):
                url = channel if isinstance(channel, str) else channel["channel"]
                document.addresses.append(Address("channel", url, source.at_key("channels")))
            for name, entry in table.get("dependencies", {}).items():
                given = {"version": entry} if isinstance(entry, str) else entry
                channel = f"{given['channel']}::" if "channel" in given else ""
                # To pixi a bare 3.11 means that series.
                version = re.sub(r"^\d+(\.\d+)?$", r"\g<0>.*", given.get("version", "*").replace(" ", ""))
                text = f"{channel}{name} {version} {given.get('build', '')}"
                document.conda.append(parse_conda(text, source.at_key(name)))
            _read_options(context, source, table)
            for name, entry in table.get("pypi-dependencies", {}).items():
                add_requirement(context, source, name, entry)
                if isinstance(entry, dict) and "index" in entry:
                    only = (canonicalize_name(name),)
                    document.addresses.append(Address("index", entry["index"], source.at_key(name), only))


def _read_options(context: ReadContext, source: Source, table: Table) -> None:
    document, options, activation = context.document, table.get("pypi-options", {}), table.get("activation", {})
    if url := options.get("index-url"):
        document.addresses.append(Address("index", url, source.at_key("index-url"), replaces_pypi=True))
    for url in options.get("extra-index-urls", ()):
        document.addresses.append(Address("index", url, source.at_key("extra-index-urls")))
    for page in options.get("find-links", ()):
        url = context.index_address(page.get("url") or page["path"], source.path.parent)
        document.addresses.append(Address("links", url, source.at_key("find-links")))
    read_install_options(document, source, table | options)
    for name, value in activation.get("env", {}).items():
        add_variable(document, name, str(value), source.at_key(name))
    if activation.get("scripts"):
        message = f"an image cannot run pixi's activation scripts ({source.at_key('scripts')})"
        document.refuse(message, "set their variables under [activation.env] instead")


def _tables(context: ReadContext, manifest: Table) -> Iterator[Table]:
    """Yield every table that adds to the environment on this platform."""
    default = manifest.get("environments", {}).get("default", {})
    default = {"features": default} if isinstance(default, list) else default
    if not context.groups and not _has_torch(manifest, default):
        others = {n: {"features": e} if isinstance(e, list) else e for n, e in manifest.get("environments", {}).items()}
        with_torch = [name for name, environment in others.items() if _has_torch(manifest, environment)]
        for name in sorted(with_torch, key=lambda name: not re.search("gpu|cuda", name))[:1]:
            default = others[name]
            context.document.notes.append(Note("chose", f"pixi's environment {name}", "the default one has no torch"))
    named = [manifest.get("feature", {}).get(name, {}) for name in (*default.get("features", ()), *context.groups)]
    yield {
        key: value
        for name in ("project", "workspace")
        for key, value in manifest.get(name, {}).items()
        if key != "dependencies"
    }
    for feature in named if default.get("no-default-feature") else [manifest, *named]:
        yield feature
        for target in ("unix", "linux", context.document.platform.conda_subdir):
            yield feature.get("target", {}).get(target, {})


def _has_torch(manifest: Table, environment: Table) -> bool:
    features = [manifest, *(manifest.get("feature", {}).get(name, {}) for name in environment.get("features", ()))]
    names = (name for each in features for key in ("dependencies", "pypi-dependencies") for name in each.get(key, ()))
    return any(matches("conda.torch", name) for name in names)
