"""What a SIF and a .sqsh file have in common: each is one file around a squashfs."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, ClassVar

from torchkiln.conda.toolchain import tool
from torchkiln.image.assembly import Assembler, Assembly
from torchkiln.image.formats.file import File, walk_folder
from torchkiln.image.formats.squashfs.writer import writing_squashfs
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.system import process
from torchkiln.system.claims import scratch
from torchkiln.system.errors import ToolFailed


class SquashfsImage(Image):
    is_one_file = keeps_compression = True
    size_over_layers = 1
    file_system_start: ClassVar[int] = 0
    mode: ClassVar[int] = 0o444

    @classmethod
    def build(cls, project: Project, assemble: Assembler, path: Path) -> None:
        with scratch(path.parent) as beside:
            with (beside / "draft").open("wb") as file:
                with writing_squashfs(file, cls.file_system_start) as writer:
                    assembly = assemble(writer.add)
                    writer.finish(assembly.tree, project.reporter)
                cls.add_records(file, assembly)
                file.flush()
                os.fsync(file.fileno())
            (beside / "draft").chmod(cls.mode)
            (beside / "draft").replace(path)

    @classmethod
    def write(cls, project: Project, assembly: Assembly, path: Path) -> None:
        cls.build(project, lambda _: assembly, path)

    @classmethod
    @abstractmethod
    def add_records(cls, file: IO[bytes], assembly: Assembly) -> None:
        """Add what can be read without mounting the image, to a file that holds the squashfs."""

    @property
    def offset(self) -> int:
        """Return where this file's squashfs starts, which differs in the files of other tools and releases."""
        return 0

    def files(self, project: Project, work: Path, *, offline: bool) -> Iterator[File]:
        return self._unpack(project, work, (), offline=offline)

    def some_files(self, project: Project, work: Path, paths: Sequence[str]) -> Iterator[File]:
        return self._unpack(project, work, paths, offline=False)

    def _unpack(self, project: Project, work: Path, only: Sequence[str], *, offline: bool) -> Iterator[File]:
        # A damaged block leaves its file short, which then shows as a difference.
        options = ["-no-xattrs", "-no-wildcards", "-no-progress", "-ignore-errors", "-processors", str(project.jobs)]
        options += ["-offset", str(self.offset), "-force", "-dest"]
        done = process.capture([tool(project, "unsquashfs", offline=offline), *options, work, self.path, *only])
        if "No space left" in done.stderr:
            raise ToolFailed("there is no room to unpack the image", "move TORCHKILN_CACHE", done.tail)
        return walk_folder(work)
