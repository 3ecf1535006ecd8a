"""Where builds are kept, and what an image argument means."""

import os
import re
import tarfile
from dataclasses import replace
from pathlib import Path

from torchkiln.catalog.platforms import PLATFORMS, own_platform
from torchkiln.image.formats import sif
from torchkiln.image.history import kept_builds, note_current, split_name
from torchkiln.image.manifest import MANIFEST_FILE, SHARE
from torchkiln.image.outputs.docker import FOREIGN, DockerImage
from torchkiln.image.outputs.env import PlainEnvironment
from torchkiln.image.outputs.image import Image
from torchkiln.image.outputs.oci import OciArchive
from torchkiln.image.outputs.sif import SifImage
from torchkiln.image.outputs.sqsh import SqshImage, is_squashfs
from torchkiln.project.model import Project
from torchkiln.project.settings import FILE_NAME
from torchkiln.project.sites import find_site, target_platform
from torchkiln.system.errors import InputError, UsageError, suggest

OUTPUTS: dict[str, type[Image]] = {
    output.kind: output for output in (SifImage, SqshImage, OciArchive, DockerImage, PlainEnvironment)
}
BUILD_NAME = re.compile(r"([\w.-]+)(?::(\w+))?(?:~(\d+))?")
"""This matches a name, its format, and how many builds to go back."""
_SUFFIX = "|".join(f"{platform.suffix}(?=:|$)" for platform in PLATFORMS if platform.suffix)


def reference(name: str, kind: str) -> str:
    """Return how a build is named on the command line."""
    return name if kind == "sif" else f"{name}:{kind}"


def suffix_of(kind: str) -> str:
    return ".oci.tar" if kind == "oci" else f".{kind}"


def current_path(project: Project, name: str, kind: str) -> Path:
    return project.settings.out_dir / f"{name}{suffix_of(kind)}"


def local_name(project: Project, name: str, site: str | None = None) -> str:
    """Return F-aarch64 for F where that is meant. A job gives its `site`, and then this host does not count."""
    built = {each.partition(":")[0] for each in build_names(project)}
    if not any(each.suffix and each.suffixed(name) in built for each in PLATFORMS):
        return name
    there = target_platform(project, find_site(project, site or ""))
    platforms = [own_platform(), there] if site is None else [there]
    return next((each.suffixed(name) for each in platforms if each.suffixed(name) in built), name)


def usual_kind(project: Project, name: str) -> str:
    """Return the format that a bare name stands for: the SIF, or else the one that a site without Apptainer builds."""
    return next((kind for kind in ("sif", "sqsh", "oci") if current_path(project, name, kind).exists()), "sif")


def store_path(out_dir: Path, name: str, kind: str, build_id: str) -> Path:
    return out_dir / "builds" / f"{name}-{build_id}{suffix_of(kind)}"


def resolve_store_path(project: Project, image: Image) -> Path:
    """Return the stored build behind a short name. No later build replaces it."""
    if manifest := image.manifest:
        for out_dir in (project.settings.out_dir, image.path.parent):
            stored = store_path(out_dir, manifest.name, manifest.kind, manifest.id)
            if stored.exists() and stored.samefile(image.path):
                return stored
    return image.path


def open_image(path: Path) -> Image:
    if (path / SHARE).is_dir():
        return PlainEnvironment.open(path)
    if not path.is_file() or sif.is_sif(path):
        return SifImage.open(path)
    if path.suffix == ".docker":
        return DockerImage.open(path)
    return (SqshImage if is_squashfs(path) else OciArchive if tarfile.is_tarfile(path) else SifImage).open(path)


def build_names(project: Project) -> list[str]:
    """Return the current builds, as they are named on the command line."""
    kinds = {suffix_of(kind): kind for kind in OUTPUTS}
    names = map(split_name, sorted(project.settings.out_dir.glob("[!.]*.*")))
    return [reference(name, kinds[suffix]) for name, suffix in names if suffix in kinds]


def default_image(project: Project) -> str:
    """Return what --image is when it is left out: the setting, or else the only build, for any platform."""
    if given := project.settings.image:
        return project.label(project.root / given) if "/" in given or given.endswith(".sif") else given
    names = build_names(project)
    plain = {re.sub(_SUFFIX, "", name) for name in names}
    return names[0] if len(names) == 1 else plain.pop() if len(plain) == 1 else ""


def find_image(project: Project, argument: str, site: str | None = None) -> Image:
    """Open the image that an argument names. That is a path, or a build's name: F, F:FORMAT or F~1."""
    if not (argument := argument or default_image(project)):
        known = build_names(project)
        choose = f"add --image with one of {', '.join(known)}, or set image in {FILE_NAME}"
        raise UsageError("which image?", choose if known else "add --image with a path, or build one: torchkiln build")
    if argument.startswith(FOREIGN):
        return DockerImage(Path(argument))
    given, named = project.cwd / argument, _named_build(project, argument, site)
    # A folder that happens to be called "cpu" does not hide the build.
    path = named if named and not given.is_file() else given
    if not path.exists():
        known = build_names(project)
        hint = suggest(argument, known) if known else "build one: torchkiln build --flavor cpu"
        raise InputError(f"there is no image {argument!r}", hint)
    image = open_image(path)
    is_foreign = sif.is_sif(path) or is_squashfs(path) if path.is_file() else (path / ".singularity.d").is_dir()
    if not (image.manifest or is_foreign):
        hint = "name a SIF, a .sqsh file, or a build such as cpu; an OCI archive must be whole, and torchkiln's own"
        raise InputError(f"{project.label(path)} is not an image", hint)
    return image


def _named_build(project: Project, argument: str, site: str | None) -> Path | None:
    if not (found := BUILD_NAME.fullmatch(argument)):
        return None
    name = local_name(project, found[1], site)
    current, back = current_path(project, name, found[2] or usual_kind(project, name)), int(found[3] or 0)
    if not (found[3] and current.exists()):
        return current if current.exists() else None
    if back >= len(kept := kept_builds(current)):
        message = f"there is no {argument}: {len(kept)} build(s) of {found[1]} are kept"
        raise InputError(
            message, f"{found[1]}~1 is the build before the current one, until `torchkiln clean` removes it"
        )
    return kept[back]


def refuse_foreign_file(project: Project, path: Path) -> None:
    ours = path.is_symlink() and path.readlink().parts[0] == "builds"
    if path.is_file() and not ours:
        ours = sif.has_item(path, MANIFEST_FILE) or any(each.samefile(path) for each in kept_builds(path))
        ours = ours or any(output(path).read_record(MANIFEST_FILE) for output in (SqshImage, OciArchive))
    if os.path.lexists(path) and not ours:
        hint = "move it, give the build another --name, or set out_dir in torchkiln.toml"
        raise InputError(f"{project.label(path)} is in the way, and torchkiln did not build it", hint)


def make_current(project: Project, image: Image) -> Image:
    assert image.manifest
    current = current_path(project, image.manifest.name, image.kind)
    note_current(current, image.path)
    image.link_as(current)
    return replace(image, path=current)
