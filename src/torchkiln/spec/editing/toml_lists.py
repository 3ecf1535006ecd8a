"""The lists of pyproject.toml, Pipfile, pixi.toml and torchkiln.toml, edited with tomlkit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tomlkit
from packaging.utils import canonicalize_name

from torchkiln.spec.conda_syntax import parse_conda
from torchkiln.spec.editing.listing import Listing
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.readers import poetry
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin


@dataclass(kw_only=True)
class _TomlList(Listing):
    document: tomlkit.TOMLDocument
    path: Sequence[str]

    def _container(self, empty: object) -> Any:
        table: Any = self.document
        for key in self.path[:-1]:
            if key not in table:
                table[key] = tomlkit.table(is_super_table=isinstance(empty, dict))
            table = table[key]
        if self.path[-1] not in table:
            table[self.path[-1]] = empty
        return table[self.path[-1]]


class _Array(_TomlList):
    """Its entries are requirements."""

    def append(self, entry: str) -> str:
        self._container([]).append(entry)
        return self.document.as_string()

    def replace(self, index: int, entry: str) -> str:
        self._container([])[index] = entry
        return self.document.as_string()

    def remove(self, index: int) -> str:
        del self._container([])[index]
        return self.document.as_string()


class _Table(_TomlList):
    """Its keys are names, and its values are ranges of versions."""

    def append(self, entry: str) -> str:
        name, value = self._pair(entry)
        self._container({})[name] = value
        return self.document.as_string()

    def replace(self, index: int, entry: str) -> str:
        table = self._container({})
        name, value = list(table)[index], self._pair(entry)[1]
        if isinstance(table[name], Mapping) and "version" in table[name] and isinstance(value, str):
            table[name]["version"] = value  # which keeps its source and its markers
        else:
            table[name] = value
        return self.document.as_string()

    def remove(self, index: int) -> str:
        table = self._container({})
        del table[list(table)[index]]
        return self.document.as_string()

    def _pair(self, entry: str) -> tuple[str, object]:
        if self.is_conda:
            package = parse_conda(entry, Origin("the command line"))
            name, version, unfit = package.name, package.version, package.channel or package.build
            extras: Sequence[str] = ()
        else:
            item = parse_requirement(entry, Origin("the command line"))
            name, version, unfit, extras = item.name, item.specifier, item.url or item.marker, item.extras
        if unfit:
            message = f"only a name, its extras and its versions can be added to [{'.'.join(self.path)}]"
            raise InputError(message, f"write {entry} there yourself, in that tool's own form")
        table = tomlkit.inline_table()
        table.update(version=version or "*", extras=list(extras))
        return name, table if extras else version or "*"


def in_pyproject(text: str) -> Iterator[Listing]:
    document = tomlkit.parse(text)
    project, in_poetry = _at(document, "project"), ("tool", "poetry", "dependencies")
    if "dependencies" in project or not _at(document, *in_poetry):
        if project and "dependencies" not in project.get("dynamic", ()):
            yield _array(document, "project", "dependencies")
    else:
        yield _table(document, *in_poetry)
    for group in (("project", "optional-dependencies"), ("dependency-groups",)):
        yield from (_array(document, *group, name, is_main=False) for name in _at(document, *group))
    for name in _at(document, "tool", "poetry", "group"):
        yield _table(document, "tool", "poetry", "group", name, "dependencies", is_main=False)
    if _at(document, "tool", "pixi"):
        yield _table(document, "tool", "pixi", "dependencies", is_conda=True)
        yield _table(document, "tool", "pixi", "pypi-dependencies", is_main=False)


def in_pipfile(text: str) -> Iterator[Listing]:
    document = tomlkit.parse(text)
    yield _table(document, "packages")
    yield _table(document, "dev-packages", is_main=False)


def in_pixi(text: str) -> Iterator[Listing]:
    document = tomlkit.parse(text)
    for above in [(), *(("feature", name) for name in _at(document, "feature"))]:
        yield _table(document, *above, "dependencies", is_conda=True, is_main=not above)
        yield _table(document, *above, "pypi-dependencies", is_main=not above)


def _in_dependency_group(group: str, text: str) -> Iterator[Listing]:
    """Yield the lists that have a group of this name, or else a new standard one."""
    document = tomlkit.parse(text)
    names = (name for name in _at(document, "dependency-groups") if canonicalize_name(name) == canonicalize_name(group))
    standard = next(names, None)
    if in_poetry := group in _at(document, "tool", "poetry", "group"):
        yield _table(document, "tool", "poetry", "group", group, "dependencies")
    if standard or not in_poetry:
        yield _array(document, "dependency-groups", standard or group)
    if group == "dev" and _at(document, "tool", "uv", "dev-dependencies"):
        yield _array(document, "tool", "uv", "dev-dependencies")


def _in_category(group: str, text: str) -> Iterator[Listing]:
    yield _table(tomlkit.parse(text), "dev-packages" if group == "dev" else group)


def _in_feature(group: str, text: str) -> Iterator[Listing]:
    document = tomlkit.parse(text)
    yield _table(document, "feature", group, "dependencies", is_conda=True)
    yield _table(document, "feature", group, "pypi-dependencies")


IN_GROUP: dict[object, Callable[[str, str], Iterator[Listing]]] = {
    in_pyproject: _in_dependency_group,
    in_pipfile: _in_category,
    in_pixi: _in_feature,
}
"""For each format that has groups, this gives the lists of one group."""


def in_settings(text: str) -> Iterator[Listing]:
    document = tomlkit.parse(text)
    if isinstance(document.get("conda"), str):
        document["conda"] = [document["conda"]]
    yield _array(document, "conda", is_conda=True)


def _array(document: tomlkit.TOMLDocument, *path: str, is_conda: bool = False, is_main: bool = True) -> Listing:
    entries = [str(each) if isinstance(each, str) else "" for each in _at(document, *path)]
    return _Array(document=document, path=path, entries=entries, is_conda=is_conda, is_main=is_main, needs_names=True)


def _table(document: tomlkit.TOMLDocument, *path: str, is_conda: bool = False, is_main: bool = True) -> Listing:
    pairs = _at(document, *path).items()
    entries = [name + (poetry.ranges(value)[-1] if isinstance(value, str) else "") for name, value in pairs]
    return _Table(document=document, path=path, entries=entries, is_conda=is_conda, is_main=is_main, needs_names=True)


def _at(table: Any, *path: str) -> Any:
    for key in path:
        table = table.get(key, {})
    return table
