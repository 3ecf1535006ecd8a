"""The squashfs inside a SIF or a .sqsh file. It is the layers' data, end to end, with new tables."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO

from torchkiln import process
from torchkiln.conda.toolchain import tool
from torchkiln.errors import ToolFailed
from torchkiln.files import read_chunks
from torchkiln.image.formats.file import File, walk_folder
from torchkiln.image.formats.squashfs import tables
from torchkiln.image.formats.squashfs.layer import Layer
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.project import Project
from torchkiln.reporter import Bar, Reporter

_FLUSH_EVERY = 128 << 20


def write_squashfs(reporter: Reporter, tree: Tree, image: IO[bytes], start: int) -> None:
    total = sum(layer.data_size for layer in tree.layers)
    with reporter.stage("Packing", total, in_bytes=True) as bar, ThreadPoolExecutor(2) as helpers:
        # The tables are worked out, and the disk is kept busy, while the data is copied.
        built = helpers.submit(tables.build_tables, tree)
        image.seek(start + tables.SUPERBLOCK.size)
        _copy_layers(tree.layers, image, helpers, bar)
    superblock, rest = built.result()
    image.write(rest)
    image.seek(start)
    image.write(superblock)
    image.flush()


def _copy_layers(layers: Sequence[Layer], image: IO[bytes], helpers: ThreadPoolExecutor, bar: Bar) -> None:
    flushes: list[Future[None]] = []
    flushed = 0
    for layer in layers:
        start = image.tell()
        for chunk in read_chunks(layer.file, 0, layer.data_size):
            bar.advance(image.write(chunk))
            if image.tell() - flushed > _FLUSH_EVERY and all(flush.done() for flush in flushes[-1:]):
                flushes.append(helpers.submit(os.fdatasync, image.fileno()))
                flushed = image.tell()
        if image.tell() - start != layer.data_size:
            raise ToolFailed(f"{layer.file} changed during the build", "build again")
    for flush in flushes:
        flush.result()  # a full disk may be reported only once


def unsquash(project: Project, image: Path, start: int, work: Path, *, offline: bool) -> Iterator[File]:
    # A damaged block leaves its file short, which then shows as a difference.
    options = ["-no-xattrs", "-no-progress", "-ignore-errors", "-processors", str(project.jobs)]
    options += ["-offset", str(start), "-force", "-dest"]
    done = process.capture([tool(project, "unsquashfs", offline=offline), *options, work, image])
    if "No space left" in done.stderr:
        raise ToolFailed("there is no room to unpack the image", "move TORCHKILN_CACHE", done.tail)
    return walk_folder(work)
