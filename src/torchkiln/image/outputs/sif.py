"""A SIF, for Apptainer and SingularityCE. Its file system is the layers' data, end to end, with new tables."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fnmatch import filter as matching
from pathlib import Path
from typing import IO

from torchkiln import process
from torchkiln.claims import scratch
from torchkiln.conda.toolchain import tool
from torchkiln.errors import ToolFailed
from torchkiln.files import read_chunks, replacing
from torchkiln.image.assembly import Assembly
from torchkiln.image.formats import sif
from torchkiln.image.formats.file import File, walk_folder
from torchkiln.image.formats.squashfs import tables
from torchkiln.image.formats.squashfs.layer import Layer
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.manifest import MANIFEST_FILE, RECORDS
from torchkiln.image.outputs.image import Image
from torchkiln.image.sbom import SBOM_FILE
from torchkiln.platforms import Platform
from torchkiln.project import Project
from torchkiln.reporter import Bar, Reporter

_FLUSH_EVERY = 128 << 20


class SifImage(Image):
    kind, runtime, keeps_compression, size_over_layers = "sif", "apptainer", True, 1

    @classmethod
    def write(cls, project: Project, assembly: Assembly, path: Path) -> None:
        tree = assembly.tree
        with scratch(path.parent) as beside:
            write_sif(
                project.reporter, tree, _header_items(tree), assembly.manifest.id, assembly.platform, beside / "draft"
            )
            (beside / "draft").chmod(0o555)
            (beside / "draft").replace(path)

    def read_record(self, name: str) -> bytes:
        return (self.path.is_file() and sif.read_item(self.path, name)) or b""

    def files(self, project: Project, work: Path, *, offline: bool) -> Iterator[File]:
        # A damaged block leaves its file short, which then shows as a difference.
        options = ["-no-xattrs", "-no-progress", "-ignore-errors", "-processors", str(project.jobs)]
        options += ["-offset", str(sif.file_system_start(self.path)), "-force", "-dest"]
        done = process.capture([tool(project, "unsquashfs", offline=offline), *options, work, self.path])
        if "No space left" in done.stderr:
            raise ToolFailed("there is no room to unpack the image", "move TORCHKILN_CACHE", done.tail)
        return walk_folder(work)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    def link_as(self, short_name: Path) -> None:
        try:
            with replacing(short_name) as draft:
                draft.hardlink_to(self.path)
        except OSError:  # some file systems have no hard links
            super().link_as(short_name)


def write_sif(
    reporter: Reporter, tree: Tree, items: Sequence[sif.Item], identity: str, platform: Platform, target: Path
) -> None:
    total = sum(layer.data_size for layer in tree.layers)
    with reporter.stage("Packing", total, in_bytes=True) as bar, target.open("wb") as image:
        with ThreadPoolExecutor(2) as helpers:
            # The tables are worked out, and the disk is kept busy, while the data is copied.
            built = helpers.submit(tables.build_tables, tree)
            image.seek(sif.file_system_offset(items) + tables.SUPERBLOCK.size)
            _copy_layers(tree.layers, image, helpers, bar)
        superblock, rest = built.result()
        image.write(rest)
        image.seek(sif.file_system_offset(items))
        image.write(superblock)
        image.flush()
        sif.write_header(target, items, identity, platform)
        os.fsync(image.fileno())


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


def _header_items(tree: Tree) -> list[sif.Item]:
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
