"""Reading an installed environment without running it."""

import json
import re
from collections.abc import Iterable, Iterator
from importlib.metadata import distributions
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.errors import InputError
from torchkiln.image.manifest import TorchBuild
from torchkiln.image.staging import Staging
from torchkiln.lock.model import Lock

_MODULE = re.compile(r"((?:\w+/)+)__init__\.py|(\w+)(?:\.py|\.[\w-]+\.so)")
_NOT_THE_PACKAGE = {
    "test",
    "tests",
    "testing",
    "doc",
    "docs",
    "example",
    "examples",
    "benchmarks",
    "scripts",
    "setup",
}


def installed_torch(staging: Staging, lock: Lock) -> TorchBuild:
    """What the wheel itself says it is, which must be the lock's variant."""
    path = staging.site_packages / "torch" / "version.py"
    text = path.read_text(encoding="utf-8") if path.is_file() else ""
    values = dict(re.findall(r"""^(__version__|cuda|hip)\b[^=\n]*= *['"]([^'"]+)""", text, re.MULTILINE))
    version = values.get("__version__", lock.record.torch["torch"])
    build = TorchBuild(version=version, cuda=values.get("cuda"), hip=values.get("hip"))
    if text and not build.is_of(lock.variant):
        message = f"the torch that {lock.label} names is {build}, not a {lock.variant.name} build"
        raise InputError(message, "lock again from another --source, or check the mirror")
    return build


def requested_modules(staging: Staging, lock: Lock) -> tuple[str, ...]:
    """The module that stands for each package that the spec names; programs have none."""
    files: dict[str, list[str]] = {}
    for package in lock.conda:
        if package.name in lock.record.requested:
            files[package.name] = list(_conda_files(staging, lock, package.name))
    for distribution in distributions(path=[str(staging.site_packages)]):
        listing = distribution.read_text("RECORD")
        if listing and (name := canonicalize_name(distribution.name or "")) in lock.record.requested:
            files[name] = [row.partition(",")[0] for row in listing.splitlines()]
    modules = {module for name, paths in files.items() for module in _main_modules(name, paths)}
    return tuple(sorted(modules - {"torch", "pip", "setuptools"}))


def _conda_files(staging: Staging, lock: Lock, name: str) -> Iterator[str]:
    """A package's files in site-packages; for a metapackage such as matplotlib, those of matplotlib-base."""
    site = f"{staging.site_packages.relative_to(staging.folder)}/"
    depends = next(package.depends for package in lock.conda if package.name == name)
    for package in lock.conda:
        if package.name == name or (package.name in depends and name in package.name.split("-")):
            record = Path(staging.folder, "conda-meta", f"{package.name}-{package.version}-{package.build}.json")
            yield from (f.removeprefix(site) for f in json.loads(record.read_bytes())["files"] if f.startswith(site))


def _main_modules(name: str, paths: Iterable[str]) -> list[str]:
    found = {(m[1] or m[2]).strip("/").replace("/", ".") for path in paths if (m := _MODULE.fullmatch(path))}
    public = [m for m in found if not m.startswith("_") and m.partition(".")[0] not in _NOT_THE_PACKAGE]
    depth = min((module.count(".") for module in public), default=0)
    top = sorted(module for module in public if module.count(".") == depth)
    return [module for module in top if canonicalize_name(module) == canonicalize_name(name)] or top[:3]
