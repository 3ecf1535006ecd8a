"""One pip requirement, from text to a `PipItem`."""

import re
from dataclasses import replace
from urllib.parse import parse_qsl

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from torchkiln.net.urls import file_name
from torchkiln.spec.model import Pin, PipItem, python_pin
from torchkiln.spec.readers import poetry
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin

ARCHIVES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")

_NAMED_ADDRESS = re.compile(r"([\w.-]+)\s*(?:\[([^\]]*)\])?\s*@\s*((?:[a-z+]+:|git\+|[./$]).*)", re.IGNORECASE)
_ADDRESS = re.compile(r"[a-z][a-z0-9+]*://|file:|git\+", re.IGNORECASE)
_PATH = re.compile(r"[./~]|[\w.-]+[/\\]")
_TRAILING_EXTRAS = re.compile(r"(.*?)(?:\[([\w\s,.-]*)\])?", re.DOTALL)
_OPEN_WILDCARD = re.compile(r"([<>]=?\s*[\d.]+?)\.\*")


def parse_requirement(text: str, origin: Origin, *, editable: bool = False) -> PipItem:
    text = text.strip()
    if found := _NAMED_ADDRESS.fullmatch(text):
        item = _address(found[3], origin, editable)
        return replace(item, name=canonicalize_name(found[1]), extras=_extras(found[2]) or item.extras)
    if editable or _ADDRESS.match(text) or _PATH.match(text) or text.endswith(ARCHIVES):
        return _address(text, origin, editable)
    try:
        # Old pip took ">=1.2.*" for ">=1.2".
        requirement = Requirement(_OPEN_WILDCARD.sub(r"\1", text))
    except (InvalidRequirement, RecursionError) as error:
        raise InputError(f"{text[:100]!r} is not a pip requirement ({origin})", _advice(text)) from error
    return PipItem(
        name=canonicalize_name(requirement.name),
        specifier=str(requirement.specifier).lower(),
        origin=origin,
        extras=tuple(sorted(map(canonicalize_name, requirement.extras))),
        marker=str(requirement.marker or ""),
        url=requirement.url or "",
    )


def parse_python_range(text: str, origin: Origin) -> Pin:
    """Return the pin for a range of Pythons, which may be in quotes or in Poetry's syntax."""
    try:
        ranges = poetry.ranges(_OPEN_WILDCARD.sub(r"\1", text.strip().strip("\"'")))
        return python_pin([str(SpecifierSet(each)) for each in ranges], origin)
    except InvalidSpecifier as error:
        raise InputError(f"{text!r} is not a range of versions ({origin})", "write >=3.10") from error


def wheel_identity(url: str) -> tuple[str, str] | None:
    """Return the name and version in a wheel's address."""
    try:
        name, version, _, _ = parse_wheel_filename(file_name(url.replace("\\", "/")))
    except (InvalidWheelFilename, ValueError):
        return None
    return name, str(version)


def _address(text: str, origin: Origin, editable: bool) -> PipItem:
    address, *markers = re.split(r"\s+;|;\s+|;(?=(?:python|sys|platform|os)_)", text, maxsplit=1)
    try:
        marker = str(Marker(markers[0].strip())) if markers else ""
    except (InvalidMarker, RecursionError) as error:
        hint = 'write it as in: ; python_version < "3.11"'
        raise InputError(f"{markers[0].strip()!r} is not a valid marker ({origin})", hint) from error
    address, _, fragment = address.strip().partition("#")
    options = dict(parse_qsl(fragment))
    name, extras = _split_extras(options.pop("egg", ""))
    if not name:
        address, extras = _split_extras(address)
    if not address:
        raise InputError(f"an address or a path is missing ({origin})", "write it after the option")
    wheel = wheel_identity(address)
    kept = "&".join(f"{key}={value}" for key, value in options.items() if key in ("subdirectory", "sha256"))
    return PipItem(
        # Old freezes write the version into the name: egg=voxio-1.2
        name=wheel[0] if wheel else canonicalize_name(re.sub(r"(==|-)\d+\..*|-dev$", "", name)),
        specifier="",
        origin=origin,
        extras=extras,
        marker=marker,
        url=f"{address}#{kept}" if kept else address,
        editable=editable,
        hashes=tuple(f"{key}:{value.lower()}" for key, value in options.items() if re.fullmatch(r"md5|sha\d+", key)),
    )


def _split_extras(text: str) -> tuple[str, tuple[str, ...]]:
    found = _TRAILING_EXTRAS.fullmatch(text)
    assert found
    return found[1], _extras(found[2])


def _extras(text: str | None) -> tuple[str, ...]:
    return tuple(sorted(canonicalize_name(extra) for extra in re.findall(r"[\w.-]+", text or "")))


def _advice(text: str) -> str:
    if found := re.fullmatch(r"([\w.-]+)\s*(?:=|\s)\s*(\d[\w.+*]*)", text):
        return f"pip pins with two equals signs: {found[1]}=={found[2]}"
    if re.match(r"(pip3?|conda|mamba|python) ", text):
        return "list the packages, one on each line, without the command"
    return "write one requirement on each line, as in numpy>=1.26,<2"
