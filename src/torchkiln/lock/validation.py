"""The rule that every lock must meet: one torch, of its flavor, with matching companions."""

from collections.abc import Iterable, Iterator

from packaging.version import InvalidVersion, Version

from torchkiln.errors import InputError
from torchkiln.flavors import (
    COMPANIONS,
    CONDA_NAMES,
    CORE,
    Variant,
    companion_range,
    find_flavor,
    fits_pypi_variant,
)
from torchkiln.lock.model import Lock
from torchkiln.spec.rewrite import variant_in
from torchkiln.spec.rules import matches


def check_torch(lock: Lock) -> None:
    try:
        problems = list(_problems(lock))
    except InvalidVersion as error:
        problems = [str(error)]
    if problems:
        message = f"the lock {lock.label} is refused: {'; '.join(problems)}"
        raise InputError(message, "lock again with --upgrade, or with another --source")


def conda_variant(package: str, build: str, depends: Iterable[str]) -> Variant | None:
    """Return the variant of a conda-forge torch package. Some CUDA builds of torchaudio are named cpu."""
    for dependency in depends:
        name, _, versions = dependency.partition(" ")
        if (package, name) == ("torchaudio", "cudatoolkit") and build.startswith("cpu"):
            build = "cuda" + versions.lstrip(">=")
    name = variant_in(build) or ""
    return Variant(name) if name else None


def _problems(lock: Lock) -> Iterator[str]:
    record, variant = lock.record, lock.variant
    if variant not in find_flavor(record.flavor).variants:
        yield f"{variant.name} is not a variant of {record.flavor}"
    conda = {package.name: package for package in lock.conda}
    versions: dict[str, Version] = {}
    for name in CORE:
        wheels = [package for package in record.pip if package.name == name]
        built = conda.get(CONDA_NAMES[name])
        if len(wheels) + bool(built) > 1 or (wheels and name == "torch" and "libtorch" in conda):
            yield f"it has two copies of {name}"
        elif built:
            versions[name] = Version(built.version)
            found = conda_variant(name, built.build, [" ".join(pair) for pair in built.depends.items()])
            if found != variant or record.source != "conda-forge":
                yield f"{built.filename} is not {record.source}'s {variant.name} build ({built.origin})"
        elif wheels:
            versions[name] = Version(wheels[0].version)
            if wheels[0].index != record.source or not wheel_fits(name, versions[name], variant, record.source):
                yield f"{name} {wheels[0].version} is not {record.source}'s {variant.name} build"
        elif name == "torch":
            yield "it has no torch"
    for name in COMPANIONS:
        if name in versions and "torch" in versions:
            wanted = companion_range(name, versions["torch"], any_patch=record.source == "conda-forge")
            if versions[name] not in wanted:
                yield f"{name} {versions[name]} does not go with torch {versions['torch']}"
    for package in record.pip:
        built_for = variant_in(package.version.partition("+")[2])
        if (
            built_for
            and not variant.runs(built_for)
            and package.name not in CORE
            and not matches("pip.cuda", package.name)
        ):
            yield f"{package.name} {package.version} is compiled for {built_for}, not {variant.name}"


def wheel_fits(name: str, version: Version, variant: Variant, source: str) -> bool:
    if source == "pypi":
        return not version.local and fits_pypi_variant(name, version, variant)
    # Before 0.10, one untagged torchaudio served every variant.
    untagged = name == "torchaudio" and version < Version("0.10") and not version.local
    return untagged or version.local == variant.name
