"""conda-lock's file format."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import yaml

from torchkiln.net.urls import file_name
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, read_text

ALIAS_VARIABLE = "CONDA_CHANNEL_ALIAS"
ALIAS = f"${{{ALIAS_VARIABLE}}}"
"""This stands for the channels' host in a lock, so that one lock serves every mirror."""

_REMEDY = "restore the file, or lock again with --upgrade"


@dataclass(frozen=True)
class CondaPackage:
    name: str
    version: str
    url: str
    sha256: str
    depends: dict[str, str]
    origin: Origin

    @property
    def filename(self) -> str:
        return file_name(self.url)

    @property
    def build(self) -> str:
        return self.filename.removesuffix(".conda").removesuffix(".tar.bz2").rpartition("-")[2]


def read_conda_lock(path: Path) -> tuple[CondaPackage, ...]:
    return parse_conda_lock(read_text(path, str(path)), str(path))


def parse_conda_lock(text: str, label: str) -> tuple[CondaPackage, ...]:
    lines = {line[8:]: number for number, line in enumerate(text.split("\n"), 1) if line.startswith("- name: ")}
    try:
        packages = tuple(
            CondaPackage(
                name=entry["name"],
                version=entry["version"],
                url=entry["url"],
                sha256=entry["hash"].get("sha256", ""),
                depends=dict(entry["dependencies"] or {}),
                origin=Origin(label, lines.get(entry["name"], 0)),
            )
            for entry in yaml.load(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))["package"]
        )
    except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{label} is not a readable conda lock", _REMEDY, str(error)) from error
    for package in packages:
        if not re.fullmatch("[0-9a-f]{64}", str(package.sha256)):
            raise InputError(f"{package.name} has no valid sha256 ({package.origin})", _REMEDY)
    return packages


def dependency_closure(roots: Iterable[str], packages: Iterable[CondaPackage]) -> tuple[CondaPackage, ...]:
    """Return the named packages and everything that they depend on."""
    by_name = {package.name: package for package in packages}
    seen: set[str] = set()
    waiting = list(roots)
    while waiting:
        name = waiting.pop()
        if name in by_name and name not in seen:
            seen.add(name)
            waiting += by_name[name].depends
    return tuple(package for name, package in by_name.items() if name in seen)
