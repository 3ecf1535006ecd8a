"""The squashfs inside a SIF or a .sqsh file. It is the layers' data, one after another, with new tables."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

from torchkiln.conda.toolchain import tool
from torchkiln.image.formats.file import File, walk_folder
from torchkiln.image.formats.squashfs import tables
from torchkiln.image.formats.squashfs.layer import Layer
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.project.model import Project
from torchkiln.system import process
from torchkiln.system.errors import ToolFailed
from torchkiln.system.reporter import Bar, Reporter
from torchkiln.system.tasks import stop_if_asked

_STEP, _FLUSH_EVERY = 16 << 20, 128 << 20


def write_squashfs(reporter: Reporter, tree: Tree, image: IO[bytes], start: int) -> None:
    total = sum(layer.data_size for layer in tree.layers)
    with reporter.stage("Packing", total, in_bytes=True) as bar, ThreadPoolExecutor(2) as helpers:
        # The tables are worked out, and the disk is kept busy, while the data is copied.
        built = helpers.submit(tables.build_tables, tree)
        *starts, end = (start + each for each in tables.layer_starts(tree.layers))
        image.flush()
        _copy_layers(zip(tree.layers, starts, strict=True), image.fileno(), helpers, bar)
    superblock, rest = built.result()
    image.seek(end)
    image.write(rest)
    image.seek(start)
    image.write(superblock)
    image.flush()


def _copy_layers(layers: Iterable[tuple[Layer, int]], image: int, helpers: ThreadPoolExecutor, bar: Bar) -> None:
    flushes: list[Future[None]] = []
    flushed = 0
    for layer, start in layers:
        with layer.file.open("rb") as source:
            done = 0
            while done < layer.data_size:
                stop_if_asked()
                count = _copy(source.fileno(), image, min(_STEP, layer.data_size - done), done, start + done)
                if not count:
                    raise ToolFailed(f"{layer.file} changed during the build", "build again")
                bar.advance(count)
                done += count
                if start + done - flushed > _FLUSH_EVERY and all(flush.done() for flush in flushes[-1:]):
                    flushes.append(helpers.submit(os.fdatasync, image))
                    flushed = start + done
    for flush in flushes:
        flush.result()  # a full disk may be reported only once


def _copy(source: int, target: int, count: int, source_offset: int, target_offset: int) -> int:
    """Copy up to `count` bytes. XFS and Btrfs share whole blocks instead, if both files are on one disk."""
    if whole_blocks := count - count % tables.ALIGNMENT:
        with suppress(OSError, AttributeError):  # a Python that is built for an old glibc lacks the call
            if copied := os.copy_file_range(source, target, whole_blocks, source_offset, target_offset):
                return copied
    return os.pwrite(target, os.pread(source, count, source_offset), target_offset)


def unsquash(
    project: Project, image: Path, start: int, work: Path, *, offline: bool, only: Sequence[str] = ()
) -> Iterator[File]:
    # A damaged block leaves its file short, which then shows as a difference.
    options = ["-no-xattrs", "-no-wildcards", "-no-progress", "-ignore-errors", "-processors", str(project.jobs)]
    options += ["-offset", str(start), "-force", "-dest"]
    done = process.capture([tool(project, "unsquashfs", offline=offline), *options, work, image, *only])
    if "No space left" in done.stderr:
        raise ToolFailed("there is no room to unpack the image", "move TORCHKILN_CACHE", done.tail)
    return walk_folder(work)
