"""What every lock must meet: its files belong together, and it has one torch, of its flavor, with its companions."""

from collections.abc import Iterable, Iterator

from packaging.version import InvalidVersion, Version

from torchkiln.catalog.flavors import (
    COMPANIONS,
    CONDA_NAMES,
    CORE,
    Variant,
    companion_range,
    find_flavor,
    fits_pypi_variant,
)
from torchkiln.catalog.platforms import DEFAULT_PLATFORM, PLATFORMS
from torchkiln.lock.model import CONDA_FILE, PIP_FILE, RECORD_FILE, Lock
from torchkiln.spec.rewrite import variant_in
from torchkiln.spec.rules import OPENCV, matches
from torchkiln.system.errors import InputError
from torchkiln.system.files import fingerprint
from torchkiln.system.text import Origin

REMEDY = "restore it, or lock again with --upgrade; to change a package, edit the spec"


def check_torch(lock: Lock) -> None:
    try:
        problems = list(_problems(lock))
    except InvalidVersion as error:
        problems = [str(error)]
    if problems:
        message = f"the lock {lock.label} is refused: {'; '.join(problems)}"
        raise InputError(message, "lock again with --upgrade, or with another --source")


def check_whole(lock: Lock) -> None:
    if problem := next(_mismatches(lock), None):
        raise _not_whole(lock, problem)


def check_named_packages(lock: Lock, names: Iterable[str]) -> None:
    """Refuse a lock with no seals if it lacks a conda package that its spec names."""
    lost = sorted(set(names) & set(lock.record.requested) - {*lock.versions, *OPENCV})
    if lost and lock.record.seals is None:
        raise _not_whole(lock, f"{lock.label}/{CONDA_FILE} lacks {lost[0]}, which the spec names")


def _not_whole(lock: Lock, problem: str) -> InputError:
    return InputError(f"the files of the lock {lock.label} do not belong together: {problem}", REMEDY)


def seals_of(lock: Lock) -> dict[str, str]:
    return {key: seal for key, seal, _ in _entries(lock)}


def _entries(lock: Lock) -> Iterator[tuple[str, str, str]]:
    """Yield each package's key in `seals`, its seal, and what to say if that is not the recorded one."""
    for package in lock.conda:
        seal = fingerprint([package.version, package.filename, package.sha256, package.depends])[:12]
        yield (
            package.name,
            seal,
            f"{package.filename} is not the file with the sha256 that was locked ({package.origin})",
        )
    for wheel in (wheel for wheel in lock.record.pip if wheel.sha256):
        where = Origin(f"{lock.label}/{PIP_FILE}", wheel.line)
        yield (
            f"pip:{wheel.name}",
            wheel.sha256[:12],
            f"{wheel.filename} does not have the sha256 that is locked ({where})",
        )


def _mismatches(lock: Lock) -> Iterator[str]:
    record, conda = lock.record, {package.name: package for package in lock.conda}
    where = f"{lock.label}/{CONDA_FILE}"
    if record.seals is not None:
        yield from (problem for key, seal, problem in _entries(lock) if record.seals.get(key) != seal)
        yield from (f"{where} lacks {name}" for name in sorted(record.seals.keys() - seals_of(lock).keys()))
    # These hold for a lock with no seals too.
    for package in lock.conda:
        if package.url.split("/")[-2:-1] in ([each.conda_subdir] for each in PLATFORMS if each != lock.platform):
            yield f"{package.filename} is not for {lock.platform.name} ({package.origin})"
    if "python" not in conda or conda["python"].version != record.python:
        yield f"{where} lacks python {record.python}, which {RECORD_FILE} records"
    for package in lock.conda:
        if conda[package.name] is not package or not package.filename.startswith(f"{package.name}-{package.version}-"):
            yield f"{package.name} is listed twice, or with the file of another version ({package.origin})"
        for name in (name for name in package.depends if name not in conda and not name.startswith("__")):
            yield f"{where} lacks {name}, which {package.name} needs"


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
    # Many of the index's Arm wheels are untagged. Such a torch may lack CUDA, so only cpu can take it.
    if not version.local and variant.platform != DEFAULT_PLATFORM:
        untagged |= variant.vendor == "cpu" or name in COMPANIONS
    return untagged or version.local == variant.name
