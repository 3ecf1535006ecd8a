"""What differs between two images or locks."""

import json
from contextlib import suppress
from dataclasses import dataclass, field

from torchkiln.image.outputs.image import Image
from torchkiln.image.sbom import SBOM_FILE
from torchkiln.image.store import BUILD_NAME, build_names, find_image, local_name
from torchkiln.lock import store
from torchkiln.lock.model import Lock
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError, KilnError, suggest
from torchkiln.system.records import Model, Record


class PackageDifference(Model):
    name: str
    a: str | None
    b: str | None
    """A package with one version on both sides comes from different files."""
    a_bytes: int | None
    b_bytes: int | None


class Difference(Record):
    a: str
    b: str
    same: bool
    a_bytes: int | None
    b_bytes: int | None
    options: dict[str, tuple[str, str]]
    packages: tuple[PackageDifference, ...]


@dataclass(frozen=True)
class _Side:
    label: str
    options: dict[str, str]
    versions: dict[str, str]
    hashes: dict[str, str]
    size: int | None = None
    sizes: dict[str, int] = field(default_factory=dict)


def compare_contents(project: Project, first: str, second: str) -> Difference:
    a, b = _find(project, first), _find(project, second)
    # An image has options that a lock lacks, and the other way round.
    options = {key: (value, b.options[key]) for key, value in a.options.items() if b.options.get(key, value) != value}
    packages = tuple(
        PackageDifference(
            name=name,
            a=a.versions.get(name),
            b=b.versions.get(name),
            a_bytes=a.sizes.get(name),
            b_bytes=b.sizes.get(name),
        )
        for name in sorted(a.versions.keys() | b.versions.keys())
        if a.versions.get(name) != b.versions.get(name) or len({s.hashes[name] for s in (a, b) if name in s.hashes}) > 1
    )
    same = not (options or packages)
    return Difference(
        a=a.label, b=b.label, same=same, a_bytes=a.size, b_bytes=b.size, options=options, packages=packages
    )


def _find(project: Project, argument: str) -> _Side:
    """Return what an argument stands for. A name stands for its image, or for its lock if it has not been built."""
    argument = local_name(project, argument)
    path, builds, envs = project.cwd / argument, build_names(project), project.settings.envs_dir
    folders = [path.parent] if path.name in store.FILES else [] if argument in builds else [path, envs / argument]
    if folder := next(filter(store.has_lock, folders), None):
        return _of_lock(store.read_lock(folder, project.label(folder)))
    if (named := BUILD_NAME.fullmatch(argument)) and not (named[3] or path.exists() or argument in builds):
        known = list(dict.fromkeys([*builds, *store.lock_names(envs)]))
        hint = suggest(argument, known) if known else "give the path of an image, or of a lock's folder"
        raise InputError(f"there is no image or lock {argument!r}", hint)
    return _of_image(project, find_image(project, argument))


def _of_lock(lock: Lock) -> _Side:
    record = lock.record
    options = {
        **record.model_dump(include={"flavor", "variant", "source", "glibc"}),
        "spec": " ".join([record.spec.path, *record.spec.extras, *record.spec.groups]),
        "as of": str(record.as_of or "-"),
        "chosen GPUs": " ".join(record.gpu_arch) or "-",
    }
    hashes = {p.name: p.sha256 for p in lock.conda} | {p.name: p.sha256 or p.url for p in record.pip}
    return _Side(lock.label, options, lock.versions, hashes)


def _of_image(project: Project, image: Image) -> _Side:
    if not (manifest := image.manifest):
        raise InputError(
            f"{project.label(image.path)} has no torchkiln manifest", "only its own images can be compared"
        )
    options = {
        **manifest.model_dump(include={"flavor", "variant", "source", "torchkiln"}),
        "build": manifest.id,
        "format": manifest.kind,
        "compress": manifest.compress or "-",
        "compiler": str(manifest.compiler).lower(),
        "base": manifest.base or "built in",
        "GPU code": " ".join(manifest.gpu_arch) or "-",
        "build variables": " ".join(f"{name}={value}" for name, value in manifest.build_variables.items()) or "-",
        "project": str(manifest.project or "-"),
    }
    hashes, size = {}, None
    with suppress(KilnError):  # a Docker image needs its daemon for these
        size = image.size
        for each in json.loads(image.read_record(SBOM_FILE) or "{}").get("components", ()):
            if each["bom-ref"].startswith(("environment:", "pip:")):
                hashes[each["name"]] = (
                    each["hashes"][0]["content"] if each["hashes"] else each["properties"][0]["value"]
                )
    return _Side(project.label(image.path), options, manifest.packages, hashes, size, manifest.sizes)
