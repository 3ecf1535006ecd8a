"""A bare squashfs, for enroot and pyxis. A zip of its records follows it, which no reader of squashfs looks at."""

import os
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from torchkiln.image.assembly import Assembly
from torchkiln.image.formats.file import File
from torchkiln.image.manifest import MANIFEST_FILE, RECORDS, Manifest
from torchkiln.image.outputs.image import Image
from torchkiln.image.outputs.squashfs import unsquash, write_squashfs
from torchkiln.image.outputs.variables import variables_with_gpus
from torchkiln.image.sbom import SBOM_FILE
from torchkiln.project.model import Project
from torchkiln.system.claims import scratch


class SqshImage(Image):
    # Apptainer starts a bare squashfs too, so enroot is needed only where a site prescribes it.
    kind, size_over_layers = "sqsh", 1
    has_entrypoint = is_one_file = keeps_compression = True

    @classmethod
    def own_records(cls, manifest: Manifest) -> dict[str, str]:
        return {"etc/environment": "".join(f"{line}\n" for line in variables_with_gpus(manifest))}

    @classmethod
    def write(cls, project: Project, assembly: Assembly, path: Path) -> None:
        with scratch(path.parent) as beside:
            with (beside / "draft").open("wb") as image:
                write_squashfs(project.reporter, assembly.tree, image, 0)
                image.seek(0, os.SEEK_END)
                with zipfile.ZipFile(image, "w") as records:
                    for name in (MANIFEST_FILE, SBOM_FILE):
                        records.writestr(zipfile.ZipInfo(name), assembly.tree.read(f"{RECORDS}/{name}"))
                image.flush()
                os.fsync(image.fileno())
            (beside / "draft").chmod(0o444)
            (beside / "draft").replace(path)

    def read_record(self, name: str) -> bytes:
        with suppress(zipfile.BadZipFile, KeyError, IsADirectoryError), zipfile.ZipFile(self.path) as records:
            return records.read(name)
        return b""

    def files(self, project: Project, work: Path, *, offline: bool) -> Iterator[File]:
        return unsquash(project, self.path, 0, work, offline=offline)

    def some_files(self, project: Project, work: Path, paths: Sequence[str]) -> Iterator[File]:
        return unsquash(project, self.path, 0, work, offline=False, only=paths)


def is_squashfs(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"hsqs"
