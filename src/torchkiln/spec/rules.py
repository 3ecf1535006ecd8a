"""The tables in rules.toml."""

import fnmatch
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

import tomli
from packaging.utils import canonicalize_name

from torchkiln.catalog.flavors import CORE

_TABLES = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Limit:
    beside: str
    limit: str
    why: str
    conda: bool = False
    soft: bool = False
    """This says whether it gives way to the user's own pin."""


@dataclass(frozen=True)
class Libraries:
    wheels: str
    why: str
    conda: str = ""
    python: str = ""
    advice: str = ""
    """This package is named to the user instead of being added."""
    unless: str = ""
    """Any of these packages meets the need already."""
    unless_base: bool = False
    """This says whether a base that the user names is relied on to meet it."""
    if_named: bool = False
    """This says whether it is only for a wheel that the spec itself names."""
    only_cuda: bool = False
    """This says whether it is only for a CUDA flavor."""


@dataclass(frozen=True)
class Prebuilt:
    conda: str = ""
    """This is its name on conda-forge."""
    pyg: bool = False
    github: str = ""
    """The releases of this repository have its wheels."""


@dataclass(frozen=True)
class Pairing:
    torch: dict[str, str]
    """This maps each range of the package's releases to the range of torch that they are compiled for."""
    pypi: dict[str, str]
    """This limits PyPI's releases for each major version of CUDA, or for `any` other flavor."""


PAIRINGS = {name: Pairing(**row) for name, row in _TABLES["pairings"].items()}
LIMITS = [Limit(**row) for row in _TABLES["limits"]]
LIBRARIES = [Libraries(**row) for row in _TABLES["libraries"]]
CUDA_HEADERS: list[str] = _TABLES["conda"]["cuda_headers"].split()
COMPILER_MEMORY: dict[str, int] = _TABLES["pip"]["compiler_memory"]
COMMON: list[str] = _TABLES["pip"]["common"].split()
MODULES: dict[str, str] = {name: name.replace("_", "-").lower() for name in _TABLES["pip"]["same_name"].split()}
MODULES |= _TABLES["pip"]["modules"]
IMPLIED: dict[str, str] = _TABLES["pip"]["implied"]
REMEDIES: dict[str, str] = _TABLES["pip"]["remedies"]
PROGRAMS: dict[str, str] = _TABLES["system"]["programs"]
SIGNS: dict[str, str] = _TABLES["system"]["signs"]
PREBUILT = {name: Prebuilt(**row) for name, row in _TABLES["prebuilt"].items()}
OPENCV: list[str] = _TABLES["pip"]["opencv"].split()
TRITON_FOR_TORCH: dict[str, str] = _TABLES["pip"]["tritons"]
RENAMED: dict[str, str] = _TABLES["pip"]["renamed"]


def matches(rule: str, name: str) -> bool:
    """Return whether the name is in a list such as `conda.cuda`, and not in its `not_` list."""
    table, key = rule.split(".")
    return bool(_pattern(table, key).match(name)) and not _pattern(table, f"not_{key}").match(name)


def conda_for_debian(name: str) -> list[str] | None:
    """Return the conda packages that stand for a Debian package, or None if it is unknown. Many need none."""
    for patterns, packages in _TABLES["system"]["debian"].items():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns.split()):
            return list(packages.split())
    return [] if matches("system.needless", name) else None


def is_the_flavors(name: str) -> bool:
    """Return whether the flavor chooses this pip package's build."""
    return name in CORE or matches("pip.cuda", name)


def is_public(url: str) -> bool:
    """Return whether an index, a page of links or a channel is known to hold only public packages."""
    parts = urlsplit(url)
    host = parts.hostname or ""
    return any(matches(f"indexes.{key}", host) for key in ("mirrors", "public")) or matches(
        "indexes.public_paths", parts.path
    )


@cache
def _pattern(table: str, key: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, _TABLES[table].get(key, "").split())) or "(?!)")


def pypi_name(conda_name: str) -> str:
    name = canonicalize_name(conda_name)
    return str(_TABLES["conda"]["pypi_names"].get(name, name))
