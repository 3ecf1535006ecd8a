"""What a build will be, and whether it exists already."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln import __version__
from torchkiln.files import fingerprint, sha256_file
from torchkiln.image.builds import Image, kept_path, read_manifest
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
    id: str
    path: Path

    @property
    def python_series(self) -> str:
        return ".".join(self.lock.record.python.split(".")[:2])

    def finished(self) -> Image | None:
        manifest = read_manifest(self.path)
        return Image(self.path, manifest) if manifest else None


def plan_build(project: Project, name: str, lock: Lock, kind: str, compress: str) -> BuildPlan:
    packed = kind == "sif"
    options = (compress if packed else None, packed and project.settings.compiler)
    # A plain environment works only where it was built.
    place = None if packed else str(project.settings.out_dir.resolve())
    ours = [__version__, *map(sha256_file, shipped_inputs())]
    build_id = fingerprint([name, lock.texts, kind, options, place, ours])[:12]
    return BuildPlan(name, lock, kind, *options, build_id, kept_path(project, name, kind, build_id))
