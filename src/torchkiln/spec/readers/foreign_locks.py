"""The locks of uv, Poetry, Pipenv and pixi, and pylock.toml. Each gives versions, and never addresses or hashes."""

import json
import re
from collections.abc import Callable, Iterator

import rattler
from packaging.utils import canonicalize_name

from torchkiln.catalog.platforms import Platform
from torchkiln.catalog.target import PYTHONS, Target
from torchkiln.net.urls import file_name
from torchkiln.spec.conda_syntax import parse_conda
from torchkiln.spec.model import LockedVersion, Note, applies, python_pin
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.system.errors import InputError
from torchkiln.system.text import line_of, parse_toml

Versions = Iterator[LockedVersion]


def _uv_or_poetry(source: Source, platform: Platform) -> Versions:
    for entry in parse_toml(source.text, source.label).get("package", ()):
        origin = entry.get("source", {})
        if {"editable", "virtual", "directory", "path"} & {*origin, origin.get("type")}:
            continue  # the project's own packages
        url = _git(origin["url"], origin["resolved_reference"]) if origin.get("type") == "git" else ""
        url = _git(origin["git"].partition("?")[0], origin["git"].rpartition("#")[2]) if "git" in origin else url
        wheels = [
            wheel.get("file") or file_name(wheel.get("url", ""))
            for wheel in entry.get("wheels") or entry.get("files", ())
        ]
        marker = " or ".join(f"({each})" for each in entry.get("resolution-markers", ()) if "extra" not in each)
        marker = (
            entry["markers"] if isinstance(entry.get("markers"), str) and "extra" not in entry["markers"] else marker
        )
        yield LockedVersion(canonicalize_name(entry["name"]), entry.get("version", ""), marker, url, tuple(wheels))


def _pylock(source: Source, platform: Platform) -> Versions:
    """Read a pylock.toml. packaging.pylock would refuse the whole file for one old sdist, such as a .tar.bz2."""
    for entry in parse_toml(source.text, source.label).get("packages", ()):
        url = _git(entry["vcs"]["url"], entry["vcs"]["commit-id"]) if "vcs" in entry else ""
        wheels = [
            wheel.get("name") or file_name(wheel.get("url") or wheel["path"]) for wheel in entry.get("wheels", ())
        ]
        # Extras and groups are chosen when installing, and none is here.
        if "directory" not in entry and not re.search(r"\bin (extras|dependency_groups)", entry.get("marker", "")):
            name = canonicalize_name(entry["name"])
            yield LockedVersion(name, entry.get("version", ""), entry.get("marker", ""), url, tuple(wheels))


def _pipenv(source: Source, platform: Platform) -> Versions:
    data = json.loads(source.text)
    for name, entry in data["default"].items():
        url = _git(entry["git"], entry["ref"]) if "git" in entry and "ref" in entry else ""
        yield LockedVersion(
            canonicalize_name(name), entry.get("version", "").lstrip("="), entry.get("markers", ""), url
        )


def _pixi(source: Source, platform: Platform) -> Versions:
    try:
        environment = rattler.LockFile.from_path(source.path).default_environment()
    except Exception as error:  # rattler's exceptions share no base class
        raise ValueError(str(error)) from error
    ours = [
        each for each in (environment.platforms() if environment else ()) if str(each.subdir) == platform.conda_subdir
    ]
    for package in (environment and ours and environment.packages(ours[0])) or ():
        location = str(package.location)
        if isinstance(package, rattler.PypiLockedPackage):
            url = _git(location.partition("?")[0].partition("#")[0], location.rpartition("#")[2]) * location.startswith(
                "git+"
            )
            if "://" in location:
                yield LockedVersion(canonicalize_name(package.name), str(package.version), url=url)
        elif found := re.fullmatch(r"(.+)-([^-]+)-([^-]+)\.(?:conda|tar\.bz2)", file_name(location)):
            yield LockedVersion(found[1], found[2], conda_build=found[3])


def _git(repository: str, commit: str) -> str:
    return f"git+{repository.removeprefix('git+').partition('#')[0]}@{commit}"


# The first pattern that matches a line tells the kind. Poetry's lock has a `lock-version` too.
_KINDS: dict[str, Callable[[Source, Platform], Versions]] = {
    r"^\[\[package\]\]": _uv_or_poetry,
    r"^lock-version *=": _pylock,
    r'^\s*"pipfile-spec"|^\{"_meta"': _pipenv,
    r"^version: \d+\n(?s:.*)^environments:": _pixi,
}


def recognizes(source: Source) -> bool:
    return any(line_of(source.text, pattern) for pattern in _KINDS)


def locked_versions(source: Source, platform: Platform) -> list[LockedVersion]:
    parse = next((parse for pattern, parse in _KINDS.items() if line_of(source.text, pattern)), None)
    if not parse:
        raise InputError(f"{source.label} is not a lock that torchkiln can read", "write it again with its own tool")
    with source.expecting("write the lock again with its own tool"):
        return [each for each in parse(source, platform) if each.version or each.url]


def pythons_with_wheels(versions: list[LockedVersion], platform: Platform) -> list[str]:
    """Return the Pythons for which the fewest of these packages would have to be compiled."""

    def lacking(python: str) -> int:
        target = Target(platform, python, "2.39")
        listed = (each for each in versions if each.wheels and applies(each.marker, python, platform))
        return sum(not target.best_wheel(each.wheels) for each in listed)

    counts = {python: lacking(python) for python in PYTHONS}
    return [python for python, count in counts.items() if count == min(counts.values())]


def read(context: ReadContext, source: Source) -> None:
    """Read a lock that has no manifest beside it, as a list of exact pins."""
    document = context.document
    versions = locked_versions(source, document.platform)
    document.exported = True
    document.notes.append(Note("read", source.label, "it is another tool's lock, and its versions are kept"))
    for each in versions:
        origin = source.at(
            line_of(source.text, rf'(?i)^ *(name = )?"{re.escape(each.name)}"|/{re.escape(each.name)}-\d')
        )
        context.check_size(origin)
        if each.conda_build:
            document.conda.append(parse_conda(f"{each.name} =={each.version} {each.conda_build}", origin))
        else:
            pin = f"{each.name} @ {each.url}" if each.url else f"{each.name}=={each.version}"
            document.pip.append(parse_requirement(pin + (f" ; {each.marker}" if each.marker else ""), origin))
    if wanted := re.search(r'(?m)^requires-python = "([<>=!~,.*\d ]+)"', source.text.partition("\n[[")[0]):
        document.python.append(python_pin([wanted[1]], source.at_key("requires-python")))
    pythons = pythons_with_wheels(versions, document.platform)
    document.preferred.append(python_pin([f"=={python}" for python in pythons], source.at()))
