"""ReadContext an installed environment without running it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import distributions

from packaging.utils import canonicalize_name

from torchkiln.conda.install import record_path
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.errors import InputError
from torchkiln.image.formats.squashfs.layer import Layer
from torchkiln.image.manifest import PREFIX, TorchBuild
from torchkiln.image.packages.staging import Staging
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
_TORCH_VERSION = "torch/version.py"


@dataclass(frozen=True)
class Contents:
    torch_version: str
    """The text of torch/version.py."""
    conda_files: Callable[[CondaPackage], Iterable[str]]
    pip_files: Callable[[str], Iterable[str]]
    """What a package has in site-packages."""


def notes_on(staging: Staging) -> dict[str, str]:
    """What must be known of a layer without unpacking it."""
    path = staging.site_packages / _TORCH_VERSION
    return {_TORCH_VERSION: path.read_text(encoding="utf-8")} if path.is_file() else {}


def of_layers(layers: dict[str, Layer], series: str) -> Contents:
    site = f"{PREFIX.relative_to('/')}/lib/python{series}/site-packages/"

    def files(name: str) -> Iterator[str]:
        return (each.path.removeprefix(site) for each in layers[name].entries if each.path.startswith(site))

    notes = {name: text for layer in layers.values() for name, text in layer.notes.items()}
    return Contents(
        notes.get(_TORCH_VERSION, ""), lambda package: files(package.name), lambda name: files(f"pip:{name}")
    )


def of_folder(staging: Staging) -> Contents:
    site = f"{staging.site_packages.relative_to(staging.folder)}/"
    installed = {canonicalize_name(each.name or ""): each for each in distributions(path=[str(staging.site_packages)])}

    def conda_files(package: CondaPackage) -> Iterator[str]:
        record = record_path(staging.folder, package)
        return (file.removeprefix(site) for file in json.loads(record.read_bytes())["files"] if file.startswith(site))

    def pip_files(name: str) -> list[str]:
        listing = (found := installed.get(canonicalize_name(name))) and found.read_text("RECORD")
        return [row.partition(",")[0] for row in (listing or "").splitlines()]

    return Contents(notes_on(staging).get(_TORCH_VERSION, ""), conda_files, pip_files)


def installed_torch(contents: Contents, lock: Lock) -> TorchBuild:
    """What the wheel itself says it is, which must be the lock's variant."""
    text = contents.torch_version
    values = dict(re.findall(r"""^(__version__|cuda|hip)\b[^=\n]*= *['"]([^'"]+)""", text, re.MULTILINE))
    version = values.get("__version__", lock.record.torch["torch"])
    build = TorchBuild(version=version, cuda=values.get("cuda"), hip=values.get("hip"))
    if text and not build.is_of(lock.variant):
        message = f"the torch that {lock.label} names is {build}, not a {lock.variant.name} build"
        raise InputError(message, "lock again from another --source, or check the mirror")
    return build


def requested_modules(contents: Contents, lock: Lock) -> tuple[str, ...]:
    """The module that stands for each package that the spec names; programs have none."""
    requested = lock.record.requested
    files = {each.name: list(_conda_files(contents, lock, each)) for each in lock.conda if each.name in requested}
    files |= {each.name: list(contents.pip_files(each.name)) for each in lock.record.pip if each.name in requested}
    modules = {module for name, paths in files.items() for module in _main_modules(name, paths)}
    return tuple(sorted(modules - {"torch", "pip", "setuptools"}))


def _conda_files(contents: Contents, lock: Lock, asked: CondaPackage) -> Iterator[str]:
    """For a metapackage such as matplotlib, those of matplotlib-base."""
    for package in lock.conda:
        if package == asked or (package.name in asked.depends and asked.name in package.name.split("-")):
            yield from contents.conda_files(package)


def _main_modules(name: str, paths: Iterable[str]) -> list[str]:
    found = {(m[1] or m[2]).strip("/").replace("/", ".") for path in paths if (m := _MODULE.fullmatch(path))}
    public = [m for m in found if not m.startswith("_") and m.partition(".")[0] not in _NOT_THE_PACKAGE]
    depth = min((module.count(".") for module in public), default=0)
    top = sorted(module for module in public if module.count(".") == depth)
    return [module for module in top if canonicalize_name(module) == canonicalize_name(name)] or top[:3]
