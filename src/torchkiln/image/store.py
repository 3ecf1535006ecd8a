"""Where builds are kept, and what an image argument means."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln.errors import InputError
from torchkiln.files import replacing
from torchkiln.image.formats import sif
from torchkiln.image.manifest import MANIFEST_FILE, PREFIX, SHARE, Manifest
from torchkiln.project import Project
from torchkiln.records import parse_record

KINDS = ("sif", "docker", "env")

_IN_THE_DAEMON = "docker-daemon:"


@dataclass(frozen=True)
class Image:
    path: Path
    manifest: Manifest | None
    """None for an image that torchkiln did not build."""

    foreign_tag: str = ""
    """Set for such an image in the Docker daemon."""

    @property
    def tag(self) -> str:
        """Its name in the Docker daemon; empty for any other kind."""
        return docker_tag(self.manifest) if self.manifest and self.manifest.kind == "docker" else self.foreign_tag

    @property
    def is_plain_environment(self) -> bool:
        return self.manifest is not None and self.manifest.kind == "env"

    def read_record(self, name: str) -> bytes:
        """A file from beside the manifest."""
        if self.tag:
            from torchkiln.net.docker_daemon import read_file

            return read_file(self.tag, PREFIX / SHARE / name)
        return (self.path / SHARE / name).read_bytes() if self.path.is_dir() else sif.read_item(self.path, name) or b""

    @property
    def size(self) -> int:
        if self.tag:
            from torchkiln.net.docker_daemon import image_size

            return image_size(self.tag)
        files = [self.path] if self.path.is_file() else self.path.resolve().rglob("*")
        return sum(file.lstat().st_size for file in files)


def reference(name: str, kind: str) -> str:
    """How a build is named on the command line."""
    return name if kind == "sif" else f"{name}:{kind}"


def docker_tag(manifest: Manifest) -> str:
    return f"torchkiln/{re.sub('[^a-z0-9]+', '-', manifest.name.lower()).strip('-')}:{manifest.id}"


def current_path(project: Project, name: str, kind: str) -> Path:
    return project.settings.out_dir / f"{name}.{kind}"


def store_path(project: Project, name: str, kind: str, build_id: str) -> Path:
    return project.settings.out_dir / "builds" / f"{name}-{build_id}.{kind}"


def resolve_store_path(project: Project, image: Image) -> Path:
    """The kept build behind a short name, which no later build replaces."""
    if image.manifest:
        for builds in (project.settings.out_dir / "builds", image.path.parent / "builds"):
            kept = builds / store_path(project, image.manifest.name, image.manifest.kind, image.manifest.id).name
            if kept.exists() and kept.samefile(image.path):
                return kept
    return image.path


def read_manifest(path: Path) -> Manifest | None:
    if path.suffix == ".docker":  # the daemon has the image, and this file its manifest
        content = path.read_bytes() if path.is_file() else None
    elif path.is_file():
        content = sif.read_item(path, MANIFEST_FILE)
    else:
        file = path / SHARE / MANIFEST_FILE
        content = file.read_bytes() if file.is_file() else None
    return parse_record(Manifest, content, f"the manifest of {path}", "build it again") if content else None


def find_image(project: Project, argument: str) -> Image:
    """An argument is a path, or a build's name: F, F:env or F:docker."""
    if argument.startswith(_IN_THE_DAEMON):
        return Image(Path(argument), None, argument.removeprefix(_IN_THE_DAEMON))
    name, _, kind = argument.partition(":")
    named = current_path(project, name, kind or "sif")
    given = project.root / argument
    # A folder that happens to be called "cpu" does not hide the build.
    path = named if "/" not in argument and named.exists() and not given.is_file() else given
    if not argument or not path.exists():
        builds = [(p.stem, p.suffix[1:]) for p in sorted(project.settings.out_dir.glob("*.*"))]
        known = ", ".join(reference(*build) for build in builds if build[1] in KINDS)
        hint = f"the builds here are {known}" if known else "build one: torchkiln build --flavor cpu"
        raise InputError(f"there is no image {argument!r}", hint)
    manifest = read_manifest(path)
    if not (manifest or (sif.is_sif(path) if path.is_file() else (path / ".singularity.d").is_dir())):
        raise InputError(f"{project.label(path)} is not an image", "name a SIF file, or a build such as cpu")
    return Image(path, manifest)


def refuse_foreign_file(project: Project, path: Path) -> None:
    ours = path.is_symlink() and path.readlink().parts[0] == "builds"
    if os.path.lexists(path) and not ours and not (path.is_file() and sif.has_item(path, MANIFEST_FILE)):
        hint = "move it, give the build another --name, or set out_dir in torchkiln.toml"
        raise InputError(f"{project.label(path)} is in the way, and torchkiln did not build it", hint)


def make_current(project: Project, image: Image) -> Image:
    """Give a kept build its short name. Whoever has the old one open keeps it."""
    assert image.manifest
    current = current_path(project, image.manifest.name, image.manifest.kind)
    with replacing(current) as draft:
        if image.manifest.kind == "sif":
            with suppress(OSError):  # some file systems have no hard links
                draft.hardlink_to(image.path)
        if not draft.exists():
            draft.symlink_to(image.path.relative_to(current.parent))
    if image.tag:
        from torchkiln.net.docker_daemon import tag_as_latest

        tag_as_latest(image.tag)
    return Image(current, image.manifest)
