"""What an archive holds. It is a plain tar of regular files, so that it opens with no torchkiln too.

README.md, SHA256SUMS, archive.json
records/            The runs' records, laid out as in a project.
code/RUN/           Each run's code.
extras/RUN/         The packages that --with added.
images/             Their images.
outputs/DIGEST/     The outputs that are compared by their tensors or values.
inputs/DIGEST       The inputs, if they were asked for. Each is a file or a folder.
models/hub/         A Hugging Face cache with the runs' models.
toolchain/DIGEST/   The packages of Apptainer, for a machine that has neither it nor a network.
"""

from dataclasses import dataclass
from pathlib import Path
from shutil import copytree
from typing import Annotated

from pydantic import Field

from torchkiln.image.outputs.image import Image
from torchkiln.image.store import open_image
from torchkiln.runs.code import add_withheld_files
from torchkiln.runs.record import InnerPath
from torchkiln.runs.sources import Source
from torchkiln.runtime.run_spec import Extras
from torchkiln.system.records import Model, VerbatimRecord

INDEX, CHECKSUMS = "archive.json", "SHA256SUMS"


class ArchivedRun(Model):
    id: Annotated[str, Field(pattern=r"^[0-9a-f]{12}\w*$")]
    image: InnerPath
    gaps: tuple[str, ...] = ()
    """These say what could not be restored of its code."""


class Index(VerbatimRecord):
    runs: Annotated[tuple[ArchivedRun, ...], Field(min_length=1)]


def output_member(place: str, digest: str) -> str:
    return f"outputs/{digest}/{Path(place).name}"


@dataclass(frozen=True)
class InArchive(Source):
    folder: Path
    """The archive was unpacked here."""
    entry: ArchivedRun

    def write_code(self, folder: Path) -> list[str]:
        (code := self.folder / "code" / self.run.id).mkdir(parents=True, exist_ok=True)
        copytree(code, folder)
        return [*self.entry.gaps, *add_withheld_files(self.project, self.run, folder)]

    def image(self) -> Image:
        return open_image(self.folder / self.entry.image)

    def extras(self) -> Extras | None:
        packages = self.run.record.extras
        return Extras(folder=str(self.folder / "extras" / self.run.id), packages=packages) if packages else None

    def hub(self) -> Path:
        return self.folder / "models/hub"

    def original(self, place: str) -> Path | None:
        path = self.folder / output_member(place, self.run.outputs[place])
        return path if path.is_file() else None

    def input_path(self, place: str) -> Path:
        packed = self.folder / "inputs" / self.run.inputs[place]
        return packed if packed.exists() else super().input_path(place)
