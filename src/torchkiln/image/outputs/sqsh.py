"""A bare squashfs, for enroot and pyxis. A zip of its records follows it, which no reader of squashfs looks at."""

import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from torchkiln.image.assembly import Assembly
from torchkiln.image.manifest import MANIFEST_FILE, RECORDS, Manifest
from torchkiln.image.outputs.squashfs import SquashfsImage
from torchkiln.image.outputs.variables import variables_with_gpus
from torchkiln.image.sbom import SBOM_FILE


class SqshImage(SquashfsImage):
    # Apptainer starts a bare squashfs too, so enroot is needed only where a site prescribes it.
    kind, has_entrypoint = "sqsh", True

    @classmethod
    def own_records(cls, manifest: Manifest) -> dict[str, str]:
        return {"etc/environment": "".join(f"{line}\n" for line in variables_with_gpus(manifest))}

    @classmethod
    def add_records(cls, file: IO[bytes], assembly: Assembly) -> None:
        file.seek(0, os.SEEK_END)
        with zipfile.ZipFile(file, "w") as records:
            for name in (MANIFEST_FILE, SBOM_FILE):
                records.writestr(zipfile.ZipInfo(name), assembly.tree.read(f"{RECORDS}/{name}"))

    def read_record(self, name: str) -> bytes:
        with suppress(zipfile.BadZipFile, KeyError, IsADirectoryError), zipfile.ZipFile(self.path) as records:
            return records.read(name)
        return b""


def is_squashfs(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"hsqs"
