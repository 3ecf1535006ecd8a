"""What every output has in common. Each output is a subclass, and is listed in image/store.py."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from torchkiln.image.assembly import Assembler, Assembly
from torchkiln.image.formats.file import File
from torchkiln.image.manifest import MANIFEST_FILE, Manifest
from torchkiln.lock.model import Lock
from torchkiln.project.model import Project
from torchkiln.system.files import replacing
from torchkiln.system.records import parse_record


@dataclass(frozen=True)
class Image(ABC):
    path: Path
    manifest: Manifest | None = None
    """An image that torchkiln did not build has none."""

    kind: ClassVar[str]
    """This is its name after --format."""
    has_base: ClassVar[bool] = True
    has_entrypoint: ClassVar[bool] = False
    """Its runtime does not read Apptainer's scripts, so a script of ours sets the variables."""
    is_one_file: ClassVar[bool] = False
    keeps_compression: ClassVar[bool] = False
    size_over_layers: ClassVar[float]
    """It takes about this many times the size of its layers in out/."""

    @classmethod
    def own_records(cls, manifest: Manifest) -> dict[str, str]:
        """Return the files that only this output has and that describe the whole image, by their paths in it."""
        return {}

    @classmethod  # noqa: B027
    def check_host(cls, lock: Lock | None) -> None:
        """Refuse to build on a host where this output cannot be made."""

    @classmethod
    def build(cls, project: Project, assemble: Assembler, path: Path) -> None:
        """Assemble the image and write it. An output that can start with the first layer overrides this."""
        cls.write(project, assemble(lambda layer: None), path)

    @classmethod
    @abstractmethod
    def write(cls, project: Project, assembly: Assembly, path: Path) -> None:
        """Write the image, which appears at `path` whole or not at all."""

    @classmethod
    def open(cls, path: Path) -> "Image":
        content = cls(path).read_record(MANIFEST_FILE) if path.exists() else b""
        return cls(
            path, parse_record(Manifest, content, f"the manifest of {path}", "build it again") if content else None
        )

    @abstractmethod
    def read_record(self, name: str) -> bytes:
        """Return the manifest or a file beside it. A missing one is empty."""

    @abstractmethod
    def files(self, project: Project, work: Path, *, offline: bool) -> Iterator[File]:
        """Yield all of the image's files. `work` is an empty folder for unpacking them."""

    def some_files(self, project: Project, work: Path, paths: Sequence[str]) -> Iterator[File]:
        """Yield at least the files at or below these paths."""
        return self.files(project, work, offline=False)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def is_whole(self) -> bool:
        return self.manifest is not None

    @property
    def tag(self) -> str:
        """Return the image's name in a daemon, if it is in one."""
        return ""

    def link_as(self, short_name: Path) -> None:
        """Give a stored build its short name. Whoever has the old one open keeps it."""
        with replacing(short_name) as draft:
            # A hard link can be copied like any file, but some file systems have none.
            with suppress(OSError):
                if self.is_one_file:
                    draft.hardlink_to(self.path)
            if not draft.exists():
                draft.symlink_to(self.path.relative_to(short_name.parent))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
