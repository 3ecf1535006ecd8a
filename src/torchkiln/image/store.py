"""Where builds are kept, and what an image argument means."""

import os
from dataclasses import replace
from pathlib import Path

from torchkiln.errors import InputError, UsageError
from torchkiln.image.formats import sif
from torchkiln.image.manifest import MANIFEST_FILE, SHARE
from torchkiln.image.outputs.docker import FOREIGN, DockerImage
from torchkiln.image.outputs.env import PlainEnvironment
from torchkiln.image.outputs.image import Image
from torchkiln.image.outputs.sif import SifImage
from torchkiln.project import Project

OUTPUTS: dict[str, type[Image]] = {output.kind: output for output in (SifImage, DockerImage, PlainEnvironment)}


def reference(name: str, kind: str) -> str:
    """Return how a build is named on the command line."""
    return name if kind == "sif" else f"{name}:{kind}"


def current_path(project: Project, name: str, kind: str) -> Path:
    return project.settings.out_dir / f"{name}.{kind}"


def store_path(out_dir: Path, name: str, kind: str, build_id: str) -> Path:
    return out_dir / "builds" / f"{name}-{build_id}.{kind}"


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
    return (DockerImage if path.suffix == ".docker" and path.is_file() else SifImage).open(path)


def find_image(project: Project, argument: str) -> Image:
    """Open the image that an argument names. That is a path, or a build's name: F, F:env or F:docker."""
    if not argument:
        raise UsageError("which image?", "add --image, with a path or a build's name such as cpu")
    if argument.startswith(FOREIGN):
        return DockerImage(Path(argument))
    name, _, kind = argument.partition(":")
    named = current_path(project, name, kind or "sif")
    given = project.root / argument
    # A folder that happens to be called "cpu" does not hide the build.
    path = named if "/" not in argument and named.exists() and not given.is_file() else given
    if not path.exists():
        builds = [(each.stem, each.suffix[1:]) for each in sorted(project.settings.out_dir.glob("*.*"))]
        known = ", ".join(reference(*build) for build in builds if build[1] in OUTPUTS)
        hint = f"the builds here are {known}" if known else "build one: torchkiln build --flavor cpu"
        raise InputError(f"there is no image {argument!r}", hint)
    image = open_image(path)
    if not (image.manifest or (sif.is_sif(path) if path.is_file() else (path / ".singularity.d").is_dir())):
        raise InputError(f"{project.label(path)} is not an image", "name a SIF file, or a build such as cpu")
    return image


def refuse_foreign_file(project: Project, path: Path) -> None:
    ours = path.is_symlink() and path.readlink().parts[0] == "builds"
    if os.path.lexists(path) and not ours and not (path.is_file() and sif.has_item(path, MANIFEST_FILE)):
        hint = "move it, give the build another --name, or set out_dir in torchkiln.toml"
        raise InputError(f"{project.label(path)} is in the way, and torchkiln did not build it", hint)


def make_current(project: Project, image: Image) -> Image:
    assert image.manifest
    current = current_path(project, image.manifest.name, image.kind)
    image.link_as(current)
    return replace(image, path=current)
