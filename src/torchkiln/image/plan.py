"""What a build will be, and whether it exists already."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from torchkiln import __version__
from torchkiln.files import fingerprint
from torchkiln.image.base.custom import Base
from torchkiln.image.manifest import Manifest
from torchkiln.image.packages.shipped import assembler_digest, runtime_files_digest
from torchkiln.image.store import Image, docker_tag, read_manifest, store_path
from torchkiln.lock.model import Lock
from torchkiln.project import Project

if TYPE_CHECKING:
    from torchkiln.image.packages.contents import Contents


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

    def manifest(self, contents: "Contents") -> Manifest:
        from torchkiln.image.packages.contents import installed_torch, requested_modules

        lock = self.lock
        return Manifest(
            name=self.name,
            id=self.id,
            kind=self.kind,
            **lock.record.model_dump(include={"flavor", "variant", "source", "python"}),
            torch=installed_torch(contents, lock),
            compress=self.compress,
            compiler=self.compiler,
            base=self.base.label if self.base else None,
            torchkiln=__version__,
            imports=requested_modules(contents, lock),
            packages=dict(sorted(lock.versions.items())),
        )

    def finished(self) -> Image | None:
        manifest = read_manifest(self.path)
        if manifest and self.kind == "docker":
            from torchkiln.net.docker_daemon import has_image

            # The daemon holds the image itself, and may have lost it.
            manifest = manifest if has_image(docker_tag(manifest)) else None
        return Image(self.path, manifest) if manifest else None


def plan_build(
    project: Project,
    name: str,
    lock: Lock,
    kind: str,
    compress: str,
    base: Base | None = None,
    *,
    compiler: bool | None = None,
) -> BuildPlan:
    compiler = project.settings.compiler if compiler is None else compiler
    options = (compress if kind == "sif" else None, kind != "env" and not base and compiler)
    # A plain environment works only where it was built.
    place = str(project.settings.out_dir.resolve()) if kind == "env" else None
    ours = [__version__, assembler_digest(), runtime_files_digest()]
    build_id = fingerprint([name, lock.texts, kind, options, base and base.identity, place, ours])[:12]
    return BuildPlan(name, lock, kind, *options, base, build_id, store_path(project, name, kind, build_id))
