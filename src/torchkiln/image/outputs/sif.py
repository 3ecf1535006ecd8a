"""A SIF, for Apptainer and SingularityCE."""

import json
import os
from collections.abc import Iterator, Sequence
from fnmatch import filter as matching
from pathlib import Path

from torchkiln.catalog.platforms import Platform
from torchkiln.image.assembly import Assembly
from torchkiln.image.formats import sif
from torchkiln.image.formats.file import File
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.manifest import MANIFEST_FILE, RECORDS
from torchkiln.image.outputs.image import Image
from torchkiln.image.outputs.squashfs import unsquash, write_squashfs
from torchkiln.image.sbom import SBOM_FILE
from torchkiln.project.model import Project
from torchkiln.system.claims import scratch
from torchkiln.system.reporter import Reporter


class SifImage(Image):
    kind, keeps_compression, size_over_layers = "sif", True, 1
    is_one_file = True

    @classmethod
    def write(cls, project: Project, assembly: Assembly, path: Path) -> None:
        tree = assembly.tree
        with scratch(path.parent) as beside:
            write_sif(
                project.reporter, tree, _header_items(tree), assembly.manifest.id, assembly.platform, beside / "draft"
            )
            (beside / "draft").chmod(0o555)
            (beside / "draft").replace(path)

    def read_record(self, name: str) -> bytes:
        return (self.path.is_file() and sif.read_item(self.path, name)) or b""

    def files(self, project: Project, work: Path, *, offline: bool) -> Iterator[File]:
        return unsquash(project, self.path, sif.file_system_start(self.path) or 0, work, offline=offline)

    def some_files(self, project: Project, work: Path, paths: Sequence[str]) -> Iterator[File]:
        return unsquash(project, self.path, sif.file_system_start(self.path) or 0, work, offline=False, only=paths)


def write_sif(
    reporter: Reporter, tree: Tree, items: Sequence[sif.Item], identity: str, platform: Platform, target: Path
) -> None:
    with target.open("wb") as image:
        write_squashfs(reporter, tree, image, sif.file_system_offset(items, platform))
        sif.write_header(target, items, identity, platform)
        os.fsync(image.fileno())


def _header_items(tree: Tree) -> list[sif.Item]:
    """Return what `apptainer inspect` and `torchkiln inspect` read without mounting the image."""

    def text(name: str) -> str:
        return tree.read(f".singularity.d/{name}").decode(errors="replace")

    scripts = matching(tree.names_in(".singularity.d/env"), "9[016]-*")
    attributes = {
        "labels": json.loads(text("labels.json")),
        "deffile": text("Singularity"),
        "environment": {f"/.singularity.d/env/{name}": text(f"env/{name}") for name in scripts},
        "runscript": text("runscript"),
        "test": text("test"),
        "helpfile": text("runscript.help"),
    }
    inspected = json.dumps({"data": {"attributes": attributes}, "type": "container"})
    return [
        sif.Item(sif.DEFINITION, "", text("Singularity").encode()),
        sif.Item(sif.JSON, sif.INSPECT_METADATA, inspected.encode()),
        *(sif.Item(sif.JSON, name, tree.read(f"{RECORDS}/{name}")) for name in (MANIFEST_FILE, SBOM_FILE)),
    ]
