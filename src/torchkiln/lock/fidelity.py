"""Checking a lock against what its spec declares. A new lock that fails is refused, and an old one is stale."""

from collections.abc import Callable, Iterator, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.catalog.flavors import CORE
from torchkiln.lock.model import Lock, PipPackage
from torchkiln.lock.torch.candidates import allows_python, pins_on
from torchkiln.net.urls import redact, stored_form
from torchkiln.spec.model import LockedVersion, Pin, PipItem, Spec, applies
from torchkiln.spec.rules import OPENCV, is_the_flavors
from torchkiln.system.errors import InputError, NotLocked
from torchkiln.system.text import Origin, brief


def violations(
    spec: Spec, lock: Lock, is_same_release: Callable[[LockedVersion], bool] = lambda theirs: True
) -> Iterator[InputError]:
    """Yield each way in which a lock has a file that the spec rules out.

    `is_same_release` says whether our index lists any of the files that another tool's lock has for a version.
    """
    packages = {package.name: package for package in lock.record.pip}
    yield from _wrong_sources(spec, lock, packages)
    lines: list[PipItem | Pin] = [*spec.pip, *spec.constraints, *spec.torch]
    for line in (line for line in lines if line.hashes and applies(line.marker, lock.record.python, lock.platform)):
        by_address = [each for each in packages.values() if isinstance(line, PipItem) and _is_at(each, line.url)]
        if package := next(iter(by_address), packages.get(line.name)):
            yield from _wrong_hash(package, line.hashes, line.origin)
    for theirs in spec.hashed:
        package = packages.get(theirs.name)
        if (
            not package
            or is_the_flavors(package.name)
            or package.version != theirs.version
            or package.url != theirs.url
        ):
            continue
        # That lock may be for another Python, and so lack our file of the very same release.
        for error in _wrong_hash(package, theirs.hashes, Origin(spec.hashed_in)):
            if package.filename in theirs.wheels or not is_same_release(theirs):
                yield error
    for package in packages.values():
        if (origin := spec.no_binary.get(package.name)) and not package.from_source:
            message = f"{package.name} is to be compiled ({origin}), but the lock has {package.filename}"
            yield InputError(message, "pin a version whose source is published, or allow the wheel")
        origin = spec.only_binary.get(package.name) or spec.only_binary.get(":all:")
        if origin and package.from_source and not (package.url or package.name in spec.no_binary):
            message = f"{package.name} is not to be compiled ({origin}), but the lock has {package.filename}"
            yield InputError(message, "pin a version that has a wheel, or allow the source")


def omissions(spec: Spec, lock: Lock) -> Iterator[str]:
    """Yield what a lock lacks of the lines that `Spec.further_digest` stands for."""
    python = lock.record.python
    yield from (str(pin) for pin in spec.python if not allows_python(pin, lock.python_series))
    for pin in (pin for name in CORE for pin in pins_on(spec, name, python)):
        version = lock.record.torch.get(pin.name)
        if not pin.allows(Version(Version(version).public)) if version else pin.requested:
            yield str(pin)
    for item in (item for item in spec.further_pip if applies(item.marker, python, lock.platform)):
        if not _has(lock, item):
            yield f"{item.name or redact(item.url)}{item.specifier} ({item.origin})"
    for package in (each for each in spec.further_conda if each.name not in lock.versions):
        yield f"{package} ({package.origin})"


def from_pypi(lock: Lock) -> list[str]:
    """Return the packages that came from PyPI, except torch, Triton, pip, setuptools and all that they need."""
    ours = [*CORE, "triton", "pip", "setuptools"]
    for name in ours:
        ours += [each for each in lock.record.needs.get(name, ()) if each not in ours]
    return [package.name for package in lock.record.pip if package.index == "pypi" and package.name not in ours]


def _wrong_sources(spec: Spec, lock: Lock, packages: dict[str, PipPackage]) -> Iterator[InputError]:
    if spec.without_pypi and "needs" not in lock.record.absent_fields and (public := from_pypi(lock)):
        message = f"the spec turns PyPI off ({spec.without_pypi}), and its own sources lack {brief(public, 20)}"
        yield InputError(message, "put them there, or let PyPI serve the rest, as --extra-index-url does")
    for address in spec.of_kind("index", "links"):
        for name in (name for name in address.only if name in packages and not is_the_flavors(name)):
            if packages[name].index == "pypi":
                message = f"{name} is to come from {redact(address.url)}, and not from PyPI ({address.origin})"
                yield InputError(message, "check that it is there, and that your login may see it")
    for item in (item for item in spec.constraints if item.url and item.name in packages):
        if not packages[item.name].url:
            message = f"{item.name} is to come from {redact(item.url)}, which only a constraint says ({item.origin})"
            yield InputError(message, "write that line among the requirements too")


def _wrong_hash(package: PipPackage, hashes: Sequence[str], origin: Origin) -> Iterator[InputError]:
    if f"sha256:{package.sha256}" not in hashes:
        found = f"{package.filename} has sha256:{package.sha256}" if package.sha256 else f"{package.name} is not a file"
        message = f"{found}, but only {brief(list(hashes), 3)} is allowed ({origin})"
        yield InputError(message, "if you trust this file, write its sha256 there; no other kind of hash is checked")


def _is_at(package: PipPackage, url: str) -> bool:
    return bool(url) and stored_form(url) in (package.url, package.asked)


def _has(lock: Lock, item: PipItem) -> bool:
    """Return whether a lock is known to meet a requirement. It does not record which extras it has."""
    if item.url:
        return any(_is_at(package, item.url) for package in lock.record.pip)
    try:
        version = lock.versions[lock.find_package(item.name)]
    except NotLocked:
        return item.name in OPENCV and bool(set(OPENCV) & lock.versions.keys())
    return not item.extras and (not item.specifier or SpecifierSet(item.specifier).contains(version, prereleases=True))
