"""What every output has in common. Each output is a subclass, and is listed in image/store.py."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from torchkiln.files import replacing
from torchkiln.image.assembly import Assembly
from torchkiln.image.formats.file import File
from torchkiln.image.manifest import MANIFEST_FILE, Manifest
from torchkiln.lock.model import Lock
from torchkiln.project import Project
from torchkiln.records import parse_record


@dataclass(frozen=True)
class Image(ABC):
    path: Path
    manifest: Manifest | None = None
    """An image that torchkiln did not build has none."""

    kind: ClassVar[str]
    """This is its name after --format, and the suffix of its path."""
    runtime: ClassVar[str]
    """This entry of the table in runtime/launch.py starts it."""
    has_base: ClassVar[bool] = True
    keeps_compression: ClassVar[bool] = False
    size_over_layers: ClassVar[float]
    """It takes about this many times the size of its layers in out/."""

    @classmethod  # noqa: B027
    def check_host(cls, lock: Lock | None) -> None:
        """Refuse to build on a host where this output cannot be made."""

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

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    def is_whole(self) -> bool:
        return self.manifest is not None

    @property
    def tag(self) -> str:
        """An image in a daemon has this name there."""
        return ""

    def link_as(self, short_name: Path) -> None:
        """Give a stored build its short name. Whoever has the old one open keeps it."""
        with replacing(short_name) as draft:
            draft.symlink_to(self.path.relative_to(short_name.parent))

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
