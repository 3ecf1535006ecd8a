"""The locks of uv, Poetry, Pipenv and pixi, and pylock.toml. Each gives versions, indexes and hashes."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import rattler
from packaging.utils import canonicalize_name

from torchkiln.catalog.platforms import Platform
from torchkiln.catalog.target import PYTHONS, Target
from torchkiln.net.urls import file_name
from torchkiln.spec.conda_syntax import parse_conda
from torchkiln.spec.model import Address, LockedVersion, Note, applies, python_pin
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.spec.rules import is_the_flavors
from torchkiln.system.errors import InputError
from torchkiln.system.text import line_of, parse_toml

Versions = Iterator[LockedVersion]


def _uv_or_poetry(source: Source, platform: Platform) -> Versions:
    data = parse_toml(source.text, source.label)
    old_files = data.get("metadata", {}).get("files", {})
    for entry in data.get("package", ()):
        origin = entry.get("source", {})
        if {"editable", "virtual", "directory", "path"} & {*origin, origin.get("type")}:
            continue  # the project's own packages
        url = _git(origin["url"], origin["resolved_reference"]) if origin.get("type") == "git" else ""
        url = _git(origin["git"].partition("?")[0], origin["git"].rpartition("#")[2]) if "git" in origin else url
        url = url or (origin.get("url", "") if origin.get("type", "url") == "url" else "")
        index = origin.get("registry") or (origin["url"] if origin.get("type") == "legacy" else "")
        files = entry.get("wheels") or entry.get("files") or old_files.get(entry["name"], ())
        wheels = [wheel.get("file") or file_name(wheel.get("url", "")) for wheel in files]
        hashes = _sha256s(each.get("hash", "") for each in (*files, entry.get("sdist", {})))
        wheels = wheels if "wheels" in entry or "files" in entry else []
        marker = " or ".join(f"({each})" for each in entry.get("resolution-markers", ()) if "extra" not in each)
        marker = (
            entry["markers"] if isinstance(entry.get("markers"), str) and "extra" not in entry["markers"] else marker
        )
        name, version = canonicalize_name(entry["name"]), entry.get("version", "")
        yield LockedVersion(name, version, marker, url, tuple(wheels), index=index, hashes=hashes)


def _pylock(source: Source, platform: Platform) -> Versions:
    """Read a pylock.toml. packaging.pylock would refuse the whole file for one old sdist, such as a .tar.bz2."""
    for entry in parse_toml(source.text, source.label).get("packages", ()):
        url = _git(entry["vcs"]["url"], entry["vcs"]["commit-id"]) if "vcs" in entry else ""
        url = url or entry.get("archive", {}).get("url", "")
        files: list[dict[str, Any]] = [*entry.get("wheels", ()), entry.get("sdist", {}), entry.get("archive", {})]
        hashes = _sha256s(f"{kind}:{value}" for each in files for kind, value in each.get("hashes", {}).items())
        wheels = [
            wheel.get("name") or file_name(wheel.get("url") or wheel["path"]) for wheel in entry.get("wheels", ())
        ]
        # Extras and groups are chosen when installing, and none is here.
        if "directory" not in entry and not re.search(r"\bin (extras|dependency_groups)", entry.get("marker", "")):
            name = canonicalize_name(entry["name"])
            version, marker, index = (entry.get(key, "") for key in ("version", "marker", "index"))
            yield LockedVersion(name, version, marker, url, tuple(wheels), index=index, hashes=hashes)


def _pipenv(source: Source, platform: Platform) -> Versions:
    data = json.loads(source.text)
    indexes = {each.get("name"): each["url"] for each in data.get("_meta", {}).get("sources", ())}
    for name, entry in data["default"].items():
        url = _git(entry["git"], entry["ref"]) if "git" in entry and "ref" in entry else entry.get("file", "")
        version, marker = entry.get("version", "").lstrip("="), entry.get("markers", "")
        index, hashes = indexes.get(entry.get("index", ""), ""), _sha256s(entry.get("hashes", ()))
        yield LockedVersion(canonicalize_name(name), version, marker, url, index=index, hashes=hashes)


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
                digest = package.hashes and package.hashes.sha256
                hashes = (f"sha256:{digest.hex()}",) if digest else ()
                yield LockedVersion(canonicalize_name(package.name), str(package.version), url=url, hashes=hashes)
        elif found := re.fullmatch(r"(.+)-([^-]+)-([^-]+)\.(?:conda|tar\.bz2)", file_name(location)):
            yield LockedVersion(found[1], found[2], conda_build=found[3], index=location.rsplit("/", 2)[0])


def _sha256s(hashes: Iterable[str]) -> tuple[str, ...]:
    return tuple(each for each in hashes if each.startswith("sha256:"))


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


def follow(context: ReadContext, source: Source, versions: list[LockedVersion]) -> None:
    """Tie each package to the index that the lock names, unless the spec itself says where it comes from."""
    document = context.document
    settled = {name for address in (*document.addresses, *document.routes) for name in address.only}
    settled |= {item.name for item in document.pip if item.url}
    served: dict[str, list[str]] = {}
    for each in versions:
        is_used = any(applies(each.marker, python, document.platform) for python in PYTHONS)
        if each.index and is_used and not (each.conda_build or each.name in settled or is_the_flavors(each.name)):
            served.setdefault(each.index, []).append(each.name)
    for index, names in served.items():
        url, origin = (
            context.index_address(index, source.path.parent),
            source.at(line_of(source.text, re.escape(index))),
        )
        is_flat = url.endswith(".html") or any((source.path.parent / index).glob("*.whl"))
        document.routes.append(Address("links" if is_flat else "index", url, origin, tuple(names)))
    document.hashed, document.hashed_in = [each for each in versions if each.hashes], source.label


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
    follow(context, source, versions)
    document.exported = True
    document.notes.append(Note("read", source.label, "it is another tool's lock, and its versions are kept"))
    for each in versions:
        origin = source.at(
            line_of(source.text, rf'(?i)^ *(name = )?"{re.escape(each.name)}"|/{re.escape(each.name)}-\d')
        )
        context.check_size(origin)
        if each.conda_build:
            document.conda.append(parse_conda(f"{each.name} =={each.version} {each.conda_build}", origin))
            document.routes.append(Address("channel", each.index, origin))
        else:
            pin = f"{each.name} @ {each.url}" if each.url else f"{each.name}=={each.version}"
            document.pip.append(parse_requirement(pin + (f" ; {each.marker}" if each.marker else ""), origin))
    if wanted := re.search(r'(?m)^requires-python = "([<>=!~,.*\d ]+)"', source.text.partition("\n[[")[0]):
        document.python.append(python_pin([wanted[1]], source.at_key("requires-python")))
    pythons = pythons_with_wheels(versions, document.platform)
    document.preferred.append(python_pin([f"=={python}" for python in pythons], source.at()))
