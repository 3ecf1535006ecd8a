"""pyproject.toml: standard dependencies, extras and groups, with uv's and Poetry's own tables."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln.catalog.platforms import Platform
from torchkiln.spec.model import Address, Note, Pin, PipItem, applies, python_pin
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.readers import poetry
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.spec.readers.setup_files import declared_by_setup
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
        context.document.addresses += file.indexes(items)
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
        self.source, self.platform = source, platform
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
        try:
            return [python_pin((str(SpecifierSet(each)) for each in poetry.ranges(wanted)), origin)]
        except InvalidSpecifier as error:
            raise InputError(f"{wanted!r} is not a range of versions ({origin})", "write >=3.10") from error

    def requirements(self) -> Iterator[PipItem]:
        own_name = canonicalize_name(self.project.get("name", ""))
        optional = dict.fromkeys(_normalized(_table(self.dynamic, "optional-dependencies")), ())
        optional |= _normalized(poetry.extras(self.poetry) | _table(self.project, "optional-dependencies"))
        tables = {"extra": optional, "group": _normalized(poetry.groups(self.poetry) | self.standard_groups)}
        if "dev-dependencies" in self.uv:
            tables["group"].setdefault("dev", self.uv["dev-dependencies"])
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
        if "exclude-newer" in self.uv:
            yield Note("dropped", "exclude-newer", "--as-of DATE does the same", self.origin("exclude-newer"))
        if _table(self.tools, "conda-lock", "dependencies"):
            why = "conda packages are read from an environment.yml"
            yield Note("dropped", "[tool.conda-lock.dependencies]", why, self.source.at())

    def indexes(self, items: Iterable[PipItem]) -> Iterator[Address]:
        routes = {item.name: self._uv_source(item.name).get("index") for item in items}
        routes |= poetry.routes(self.poetry)
        for index in (*self.uv.get("index", ()), *self.poetry.get("source", ())):
            only = tuple(name for name, route in routes.items() if route and route == index.get("name"))
            explicit = index.get("explicit") or index.get("priority") == "explicit"
            if "url" in index and (only or not explicit):
                flat = index.get("format") == "flat"
                url = index["url"]
                yield Address("links" if flat else "index", url, self.origin(url), only if explicit else ())
        for url in (*filter(None, [self.uv.get("index-url")]), *self.uv.get("extra-index-url", ())):
            yield Address("index", url, self.origin(url))
        for url in self.uv.get("find-links", ()):
            yield Address("links", url, self.origin(url))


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
