"""Pipenv's Pipfile."""

import re
from dataclasses import replace
from typing import Any

from packaging.utils import canonicalize_name

from torchkiln.spec.model import Address, python_pin
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.readers import local_project, poetry, requirements_txt
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.system.errors import InputError, suggest
from torchkiln.system.text import parse_toml

_MARKER_KEYS = ("sys_platform", "os_name", "platform_system", "platform_machine", "python_version")


def recognizes(source: Source) -> bool:
    return bool(re.search(r"(?m)^[ \t]*\[(dev-)?packages\]", source.text))


def read(context: ReadContext, source: Source) -> None:
    data, document = parse_toml(source.text, source.label), context.document
    tables = ["packages", *("dev-packages" if group == "dev" else group for group in context.groups)]
    if unknown := [name for name in tables[1:] if name not in data]:
        raise InputError(f"{source.label} has no [{unknown[0]}]", suggest(unknown[0], ["dev"]))
    with source.expecting('a package is written as numpy = ">=1.26"'):
        entries = {name: entry for table in tables for name, entry in data.get(table, {}).items()}
        for name, entry in entries.items():
            add_requirement(context, source, name, entry)
        indexes = {}
        for index in data.get("source", ()):
            origin = source.at_key("url", index["url"])
            indexes[index.get("name")] = Address("index", index["url"], origin, replaces_pypi=True)
            document.addresses.append(indexes[index.get("name")])
        for name, entry in entries.items():
            route = entry.get("index") if isinstance(entry, dict) else None
            if route and route in indexes:
                document.routes.append(replace(indexes[route], only=(canonicalize_name(name),)))
            elif route not in (None, "pypi"):
                message = f"{name} is to come from {route}, which has no address here ({source.at_key(name)})"
                document.refuse(message, "add a [[source]] with that name")
        requires = data.get("requires", {})
        if python := requires.get("python_full_version") or requires.get("python_version"):
            document.python.append(
                python_pin([f"=={python}" if python[0].isdigit() else python], source.at_key("python_"))
            )


def add_requirement(context: ReadContext, source: Source, name: str, entry: Any) -> None:
    """Add a package that is written as a range, or as a table. pixi's pypi-dependencies have the same keys."""
    table = {"version": entry} if isinstance(entry, str) else entry
    origin = source.at_key(name)
    context.check_size(origin)
    url = poetry.address({"rev": table.get("ref"), "url": table.get("file", "")} | table)
    markers = [table["markers"]] if "markers" in table else []
    markers += [f"{key} {table[key]}" for key in _MARKER_KEYS if key in table]
    extras = f"[{','.join(table['extras'])}]" if table.get("extras") else ""
    text = f"{name}{extras}" + (f" @ {url}" if url else poetry.ranges(table.get("version", "*"))[-1])
    item = parse_requirement(text + (f" ; {' and '.join(markers)}" if markers else ""), origin)
    local_project.add(
        context, replace(item, editable=bool(table.get("editable"))), source.path.parent, requirements_txt.read
    )
