"""A SIF, for Apptainer and SingularityCE."""

import json
from fnmatch import filter as matching
from typing import IO

from torchkiln.image.assembly import Assembly
from torchkiln.image.formats import sif
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.manifest import MANIFEST_FILE, RECORDS
from torchkiln.image.outputs.squashfs import SquashfsImage
from torchkiln.image.sbom import SBOM_FILE


class SifImage(SquashfsImage):
    kind, file_system_start, mode = "sif", sif.FILE_SYSTEM_START, 0o555

    @classmethod
    def add_records(cls, file: IO[bytes], assembly: Assembly) -> None:
        sif.finish(file, _items(assembly.tree), assembly.manifest.id, assembly.platform)

    def read_record(self, name: str) -> bytes:
        return (self.path.is_file() and sif.read_item(self.path, name)) or b""

    @property
    def offset(self) -> int:
        return sif.file_system_start(self.path) or 0


def _items(tree: Tree) -> list[sif.Item]:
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
