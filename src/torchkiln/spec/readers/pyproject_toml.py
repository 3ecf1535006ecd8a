"""pyproject.toml: standard dependencies, extras and groups, with uv's and Poetry's own tables."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from packaging.utils import canonicalize_name

from torchkiln.catalog.platforms import Platform
from torchkiln.net.mirrors import default_pip_index
from torchkiln.spec.model import NO_DEFAULT_GROUPS, Address, Note, Pin, PipItem, applies
from torchkiln.spec.pip_syntax import parse_python_range, parse_requirement
from torchkiln.spec.readers import poetry
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.spec.readers.setup_files import declared_by_setup
from torchkiln.spec.readers.tool_options import read_install_options
from torchkiln.spec.rules import is_the_flavors
from torchkiln.system.errors import InputError, suggest
from torchkiln.system.text import Origin, line_of, parse_toml

ReadRequirements = Callable[[ReadContext, Source], None]
AddItem = Callable[[ReadContext, PipItem, Path, ReadRequirements], None]


def recognizes(source: Source) -> bool:
    return bool(re.search(r"(?m)^[ \t]*\[+ *(project|tool\.|build-system|dependency-groups)", source.text))


def declares_dependencies(source: Source) -> bool:
    """Return False for a file that only configures tools, or that leaves the dependencies to setup.py."""
    data = parse_toml(source.text, source.label)
    dynamic = _table(data, "project").get("dynamic")
    if _table(data, "tool", "poetry"):
        return True
    if isinstance(dynamic, list) and "dependencies" in dynamic:
        return "dependencies" in _table(data, "tool", "setuptools", "dynamic")
    return "project" in data or ("dependency-groups" in data and not declared_by_setup(source.path.parent))


def default_groups(source: Source) -> list[str]:
    """Return the groups that uv installs unasked: those of `default-groups`, or else `dev`."""
    data = parse_toml(source.text, source.label)
    uv = _table(data, "tool", "uv")
    known = [*_normalized(_table(data, "dependency-groups")), *(["dev"] if "dev-dependencies" in uv else [])]
    given = uv.get("default-groups", ["dev"] if "dev" in known else [])
    with source.expecting('write default-groups = ["dev"], or "all"'):
        return known if given == "all" else list(map(canonicalize_name, _as_list(given)))


def read(
    context: ReadContext,
    source: Source,
    extras: Sequence[str],
    groups: Sequence[str],
    read_requirements: ReadRequirements,
    add: AddItem,
) -> None:
    file = _File(source, context.document.platform, extras, groups)
    with source.expecting('dependencies are a list of strings, as in dependencies = ["numpy>=1.26"]'):
        context.document.python += file.python()
        for key in ("constraint-dependencies", "override-dependencies"):
            context.document.constraints += map(file.item, file.uv.get(key, ()))
        context.document.notes += file.notes()
        items = [file.with_its_source(item) for item in file.requirements()]
        file.add_indexes(context, items)
        read_install_options(context.document, source, file.uv)
        listings = list(file.listings())
    for item in items:
        context.check_size(item.origin)
        add(context, item, source.path.parent, read_requirements)
    for name in listings:
        with context.open(source.path.parent / name, file.origin(name)) as included:
            read_requirements(context, included)


class _File:
    def __init__(self, source: Source, platform: Platform, extras: Sequence[str], groups: Sequence[str]) -> None:
        data = parse_toml(source.text, source.label)
        data = {"tool": {"uv": data}} if source.path.name == "uv.toml" else data
        self.source, self.platform = source, platform
        groups = [name for name in groups if name != NO_DEFAULT_GROUPS]
        self.chosen = {"extra": list(map(canonicalize_name, extras)), "group": list(map(canonicalize_name, groups))}
        self.tools = _table(data, "tool")
        self.project = _table(data, "project")
        self.uv = _table(data, "tool", "uv")
        self.poetry = _table(data, "tool", "poetry")
        self.dynamic = _table(data, "tool", "setuptools", "dynamic")
        self.standard_groups = _table(data, "dependency-groups")
        self.uv_sources = _normalized(_table(self.uv, "sources"))
        self.lines: dict[str, int] = {}
        for number, line in enumerate(source.text.split("\n"), 1):
            for double, single, key in re.findall(r'"((?:[^"\\]|\\.)*)"|\'([^\']*)\'|^([\w.-]+) *=|#.*', line):
                self.lines.setdefault(double.replace('\\"', '"') or single or key, number)

    def origin(self, text: str) -> Origin:
        name = re.split(r"[^\w.-]", text, maxsplit=1)[0]
        return self.source.at(self.lines.get(text) or self.lines.get(name, 0))

    def item(self, text: str) -> PipItem:
        return parse_requirement(text, self.origin(text))

    def python(self) -> list[Pin]:
        wanted = self.project.get("requires-python") or _table(self.poetry, "dependencies").get("python")
        if not wanted:
            return []
        origin = self.source.at(line_of(self.source.text, r"^[ \t]*(requires-)?python *="))
        if not isinstance(wanted, str):
            raise InputError(f"the Python version must be in quotes ({origin})", 'write it as in ">=3.10"')
        return [parse_python_range(wanted, origin)]

    def requirements(self) -> Iterator[PipItem]:
        own_name = canonicalize_name(self.project.get("name", ""))
        optional = dict.fromkeys(_normalized(_table(self.dynamic, "optional-dependencies")), ())
        optional |= _normalized(poetry.extras(self.poetry) | _table(self.project, "optional-dependencies"))
        tables = {"extra": optional, "group": _normalized(poetry.groups(self.poetry) | self.standard_groups)}
        if "dev-dependencies" in self.uv:
            tables["group"]["dev"] = [*tables["group"].get("dev", ()), *self.uv["dev-dependencies"]]
        waiting = [(kind, name) for kind, names in self.chosen.items() for name in map(str, names)]
        seen = set()
        main = self.project.get("dependencies") or poetry.main(self.poetry)
        lists = [main]
        while lists or waiting:
            if not lists:
                kind, name = waiting.pop(0)
                if (key := (kind, canonicalize_name(name))) not in seen:
                    seen.add(key)
                    lists.append(self._named(tables[kind], kind, key[1]))
                continue
            for entry in _as_list(lists.pop()):
                if isinstance(entry, dict):
                    waiting.append(("group", entry["include-group"]))
                elif (item := self.item(entry)).name == own_name and own_name:
                    waiting += [("extra", extra) for extra in item.extras]
                else:
                    yield item

    def _named(self, table: dict[str, Any], kind: str, name: str) -> Any:
        if name not in table:
            hint = suggest(name, table) if table else f"it has no {kind}s; leave out --{kind}"
            raise InputError(f"{self.source.label} has no {kind} {name!r}", hint)
        return table[name]

    def listings(self) -> Iterator[str]:
        """Yield the requirements files that setuptools is told to read."""
        optional = _normalized(_table(self.dynamic, "optional-dependencies"))
        for entry in (self.dynamic.get("dependencies"), *map(optional.get, self.chosen["extra"])):
            if entry:
                yield from [entry["file"]] if isinstance(entry["file"], str) else entry["file"]

    def _uv_source(self, name: str) -> dict[str, Any]:
        given = self.uv_sources.get(name, [])
        choices = given if isinstance(given, list) else [given]
        return next(filter(self._is_in_force, choices), {})

    def _is_in_force(self, given: dict[str, Any]) -> bool:
        chosen = all(canonicalize_name(given[kind]) in names for kind, names in self.chosen.items() if kind in given)
        return chosen and applies(given.get("marker", ""), "3.12", self.platform)

    def with_its_source(self, item: PipItem) -> PipItem:
        # Since Poetry 2, its own table may only add an address to a standard dependency.
        given = self._uv_source(item.name) or _table(_normalized(_table(self.poetry, "dependencies")), item.name)
        if given.get("workspace"):
            message = f"{item.name} is a member of a uv workspace, which is not followed ({item.origin})"
            raise InputError(message, 'give its folder: { path = "...", editable = true }')
        url = poetry.address(given)
        return replace(item, url=url, specifier="", editable=bool(given.get("editable"))) if url else item

    def notes(self) -> Iterator[Note]:
        if "override-dependencies" in self.uv:
            why = "they limit versions here, and do not lift other packages' own limits"
            yield Note("read", "uv's overrides as constraints", why, self.origin("override-dependencies"))

    def _tied(self, items: Sequence[PipItem], routes: dict[str, Any]) -> dict[str, str]:
        """Return the name of the index that each item must come from, if it has one and the flavor does not own it."""
        in_poetry = ((self.item(text), index) for text, index in poetry.routed_requirements(self.poetry).items())
        routes = routes | {each.name: index for each, index in in_poetry if applies(each.marker, "3.12", self.platform)}
        return {i.name: routes[i.name].lower() for i in items if routes.get(i.name) and not is_the_flavors(i.name)}

    def add_indexes(self, context: ReadContext, items: Sequence[PipItem]) -> None:
        document = context.document

        def address(kind: Literal["index", "links"], url: str, *, is_default: bool = False) -> Address:
            return Address(kind, context.index_address(url, self.source.path.parent), self.origin(url), (), is_default)

        routes = {item.name: self._uv_source(item.name).get("index") for item in items} | poetry.routes(self.poetry)
        indexes = [(each, bool(each.get("default"))) for each in self.uv.get("index", ())]
        indexes += [(each, poetry.is_primary(each)) for each in self.poetry.get("source", ())]
        pdm = _table(self.tools, "pdm").get("source", ())
        indexes += [(each, each.get("name") == "pypi") for each in pdm]
        tied = self._tied(items, routes)
        known = {"pypi", *(each.get("name", "").lower() for each, _ in indexes)}
        for item in (item for item in items if tied.get(item.name, "pypi") not in known):
            message = f"{item.name} is to come from {tied[item.name]}, which has no address here ({item.origin})"
            document.refuse(message, "list that index in this file, with its name and its url")
        for index, is_default in indexes:
            kind: Literal["index", "links"] = "links" if index.get("format") == "flat" else "index"
            found = address(kind, index.get("url") or default_pip_index(), is_default=is_default)
            if not (index.get("explicit") or index.get("priority") == "explicit"):
                (document.addresses if "url" in index and index not in pdm else document.routes).append(found)
            elif "url" in index and (
                only := [n for n, route in routes.items() if route and route == index.get("name")]
            ):
                document.addresses.append(replace(found, only=tuple(only)))
            if only := [name for name, route in tied.items() if route == index.get("name", "").lower()]:
                document.routes.append(replace(found, only=tuple(only)))
        document.addresses += [address("index", url, is_default=True) for url in [self.uv.get("index-url")] if url]
        document.addresses += [address("index", url) for url in self.uv.get("extra-index-url", ())]
        document.addresses += [address("links", url) for url in self.uv.get("find-links", ())]


def _table(data: dict[str, Any], *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data[key] if isinstance(data.get(key), dict) else {}
    return data


def _normalized(table: dict[str, Any]) -> dict[str, Any]:
    return {canonicalize_name(name): value for name, value in table.items()}


def _as_list(value: object) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{value!r} is not a list")
    return value
