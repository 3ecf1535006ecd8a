"""What a build will be, and whether it exists already."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln import __version__
from torchkiln.files import fingerprint, sha256_file
from torchkiln.image.builds import Image, docker_tag, kept_path, read_manifest
from torchkiln.image.other_base import Base
from torchkiln.image.shipped import shipped_inputs
from torchkiln.lock.model import Lock
from torchkiln.project import Project


@dataclass(frozen=True)
class BuildPlan:
    name: str
    lock: Lock
    kind: str
    compress: str | None
    compiler: bool
    base: Base | None
    id: str
    path: Path

    @property
    def python_series(self) -> str:
        return ".".join(self.lock.record.python.split(".")[:2])

    def finished(self) -> Image | None:
        manifest = read_manifest(self.path)
        if manifest and self.kind == "docker":
            from torchkiln.image.docker_daemon import has_image

            # The daemon holds the image itself, and may have lost it.
            manifest = manifest if has_image(docker_tag(manifest)) else None
        return Image(self.path, manifest) if manifest else None


def plan_build(
    project: Project, name: str, lock: Lock, kind: str, compress: str, base: Base | None = None
) -> BuildPlan:
    options = (compress if kind == "sif" else None, kind != "env" and not base and project.settings.compiler)
    # A plain environment works only where it was built.
    place = str(project.settings.out_dir.resolve()) if kind == "env" else None
    ours = [__version__, *map(sha256_file, shipped_inputs())]
    build_id = fingerprint([name, lock.texts, kind, options, base and base.identity, place, ours])[:12]
    return BuildPlan(name, lock, kind, *options, base, build_id, kept_path(project, name, kind, build_id))
