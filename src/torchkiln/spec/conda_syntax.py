"""One conda package, from text to a `CondaItem`, and conda's versions in pip's terms."""

import re

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from rattler import MatchSpec, Version, VersionSpec
from rattler.exceptions import InvalidMatchSpecError

from torchkiln.net.urls import file_name
from torchkiln.spec.model import CondaItem
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin

_NAME = re.compile(r"[a-z0-9_][a-z0-9_.-]*")
_BUILD = re.compile(r"[\w.*+-]*")
_PACKAGE_FILE = re.compile(r"(.+)-([^-]+)-([^-]+)\.(?:conda|tar\.bz2)")


def parse_conda(text: str, origin: Origin) -> CondaItem:
    if "://" in text and (found := _PACKAGE_FILE.fullmatch(file_name(text.strip()))):
        channel = text.strip().partition("#")[0].rsplit("/", 2)[0]
        return CondaItem(found[1].lower(), f"=={found[2]}", origin, found[3], channel)
    channel, _, rest = text.strip().rpartition("::")
    name = _NAME.match(rest.strip().lower())
    try:
        match = MatchSpec(rest.strip()) if name and rest.isascii() else None
    except InvalidMatchSpecError:
        match = None
    if not (name and match and _BUILD.fullmatch(match.build or "")):
        for_pip = re.search(r"^-|[;@\[/]", rest)
        hint = "that is pip's syntax: put it under `- pip:`" if for_pip else "write it as in numpy=1.26"
        raise InputError(f"{text.strip()[:100]!r} is not a conda package ({origin})", hint)
    if re.search(r"\b(md5|sha256|url) *=", rest):
        message = f"{name[0]} names one exact file, which the conda solver cannot be held to ({origin})"
        raise InputError(message, "pin its channel and version instead; the lock then records the file's sha256")
    version = "" if match.version in (None, "*") else str(match.version)
    return CondaItem(name[0], version, origin, match.build or "", re.sub(r"/linux-\w+$", "", channel.strip()))


def pip_ranges(item: CondaItem) -> tuple[str, ...]:
    """Return the item's version as PEP 440 ranges, one for each of conda's alternatives."""
    try:
        return tuple(_pip_range(each) for each in item.version.split("|"))
    except InvalidSpecifier as error:
        message = f"{item} has a version that pip cannot express ({item.origin})"
        raise InputError(message, "write it as in =2.4 or >=2.1,<2.5") from error


def _pip_range(text: str) -> str:
    clauses = []
    for clause in filter(None, text.strip("()").split(",")):
        # conda's "=2.4" means the series; "=2.4.1" names one release.
        clause = re.sub(r"^(\d+\.\d+\.\d+[^*]*)\.\*$", r"\1", clause)
        clauses.append(f"=={clause}" if clause[0].isdigit() else clause)
    return str(SpecifierSet(",".join(clauses)))


def conda_range(specifier: str) -> str:
    """Return a PEP 440 range in conda's terms."""
    return ",".join(re.sub(r"^===?(.*\.\*)$", r"\1", clause) for clause in specifier.split(",")).replace("===", "==")


def is_within(version: str, versions: str) -> bool:
    """Return whether a conda version lies in a conda range. An empty range holds all."""
    return VersionSpec(versions or "*").matches(Version(version))
