"""Writing a squashfs: the layers' data, one after another, and then new tables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO

from torchkiln.image.formats.squashfs import tables
from torchkiln.image.formats.squashfs.layer import Layer
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.system.errors import ToolFailed
from torchkiln.system.reporter import Bar, Reporter
from torchkiln.system.tasks import TaskGroup, stop_if_asked

_STEP = 32 << 20


@contextmanager
def writing_squashfs(file: IO[bytes], start: int) -> Iterator["SquashfsWriter"]:
    """Yield a writer for a squashfs that begins at `start`. The file is complete once the block has ended."""
    with TaskGroup(limit=1) as steps:
        yield SquashfsWriter(file, start, steps)


class SquashfsWriter:
    """Takes its steps in order on another thread, so that the disk works while further layers are being made."""

    def __init__(self, file: IO[bytes], start: int, steps: TaskGroup) -> None:
        self._file, self._start, self._steps = file, start, steps
        self._added: list[Layer] = []
        self._bar, self._copied = Bar(), 0

    def add(self, layer: Layer) -> None:
        """Start to copy the layer that is expected next. A wrong guess costs time, and changes no byte."""
        self._steps.start(partial(self._copy_layer, layer, self._end))
        self._added.append(layer)

    def finish(self, tree: Tree, reporter: Reporter) -> None:
        """Copy those of the tree's layers that are not in their place yet, and write the tables."""
        wanted = tables.in_order_of_data(tree.layers)
        while [layer.file for layer in self._added] != [layer.file for layer in wanted[: len(self._added)]]:
            self._added.pop()
        self._steps.start(partial(self._file.truncate, self._end))
        with reporter.stage("Packing", sum(layer.data_size for layer in wanted), in_bytes=True) as self._bar:
            self._bar.advance(self._copied)
            for layer in wanted[len(self._added) :]:
                self.add(layer)
            self._steps.start(partial(self._write_tables, *tables.build_tables(tree)))
            self._steps.wait()
            stop_if_asked()

    @property
    def _end(self) -> int:
        return self._start + tables.layer_starts(self._added)[-1]

    def _write_tables(self, superblock: bytes, rest: bytes) -> None:
        self._file.seek(self._start)
        self._file.write(superblock)
        self._file.seek(self._end)
        self._file.write(rest)
        self._file.flush()

    def _copy_layer(self, layer: Layer, start: int) -> None:
        image, done = self._file.fileno(), 0
        with layer.file.open("rb") as source:
            while done < layer.data_size:
                stop_if_asked()
                count = _copy(source.fileno(), image, min(_STEP, layer.data_size - done), done, start + done)
                if not count:
                    raise ToolFailed(f"{layer.file} changed during the build", "build again")
                # This sends the new bytes to the disk, and frees the memory of those that have arrived there.
                with suppress(OSError):
                    os.posix_fadvise(image, 0, 0, os.POSIX_FADV_DONTNEED)
                self._bar.advance(count)
                done, self._copied = done + count, self._copied + count


def _copy(source: int, target: int, count: int, source_offset: int, target_offset: int) -> int:
    """Copy up to `count` bytes. XFS and Btrfs share whole blocks instead, if both files are on one disk."""
    if whole_blocks := count - count % tables.ALIGNMENT:
        with suppress(OSError, AttributeError):  # a Python that is built for an old glibc lacks the call
            if copied := os.copy_file_range(source, target, whole_blocks, source_offset, target_offset):
                return copied
    return os.pwrite(target, os.pread(source, count, source_offset), target_offset)
