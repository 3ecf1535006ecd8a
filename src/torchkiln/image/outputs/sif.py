"""Joining layers into a SIF."""

import json
import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torchkiln.errors import ToolFailed
from torchkiln.files import CHUNK, overwrite
from torchkiln.image.formats import sif
from torchkiln.image.formats.squashfs import tables
from torchkiln.image.formats.squashfs.codec import Codec
from torchkiln.image.formats.squashfs.layer import Layer
from torchkiln.image.manifest import MANIFEST_FILE, Manifest
from torchkiln.image.sbom import SBOM_FILE
from torchkiln.project import Project

_FLUSH_EVERY = 128 << 20


def describe(metadata: Path, root: Path, manifest: Manifest, sbom: str) -> list[sif.Item]:
    """What `apptainer inspect` and `torchkiln inspect` read without mounting the image.

    `metadata` is the base's .singularity.d. The files that repeat the items inside the image go under `root`.
    """
    labels = json.loads(_text(metadata / "labels.json") or "{}") | manifest.labels
    definition = "Bootstrap: scratch\n# Assembled by torchkiln from the locks in /opt/env/share/torchkiln/lock.\n"
    overwrite(root / ".singularity.d/labels.json", json.dumps(labels, indent=2) + "\n")
    overwrite(root / ".singularity.d/Singularity", definition)
    attributes = {
        "labels": labels,
        "deffile": definition,
        "environment": {f"/.singularity.d/env/{p.name}": _text(p) for p in sorted(metadata.glob("env/9[016]-*"))},
        "runscript": _text(metadata / "runscript"),
        "test": _text(metadata / "test"),
        "helpfile": _text(metadata / "runscript.help"),
    }
    inspected = json.dumps({"data": {"attributes": attributes}, "type": "container"})
    return [
        sif.Item(sif.DEFINITION, "", definition.encode()),
        sif.Item(sif.JSON, "inspect-metadata.json", inspected.encode()),
        sif.Item(sif.JSON, MANIFEST_FILE, manifest.to_json().encode()),
        sif.Item(sif.JSON, SBOM_FILE, sbom.encode()),
    ]


def pack_sif(
    project: Project, layers: Sequence[Layer], codec: Codec, items: Sequence[sif.Item], identity: str, target: Path
) -> None:
    total = sum(layer.data_size for layer in layers)
    with project.reporter.stage("Packing", total, in_bytes=True) as bar, target.open("wb") as image:
        with ThreadPoolExecutor(2) as helpers:
            # The tables are worked out, and the disk is kept busy, while the data is copied.
            described = helpers.submit(tables.describe, layers, codec)
            flushes: list[Future[None]] = []
            flushed = 0
            image.seek(sif.file_system_offset(items) + tables.SUPERBLOCK.size)
            for layer in layers:
                with layer.file.open("rb") as source:
                    for start in range(0, layer.data_size, CHUNK):
                        size = min(CHUNK, layer.data_size - start)
                        if image.write(source.read(size)) != size:
                            raise ToolFailed(f"{layer.file} changed during the build", "build again")
                        bar.advance(size)
                        if image.tell() - flushed > _FLUSH_EVERY and all(flush.done() for flush in flushes[-1:]):
                            flushes.append(helpers.submit(os.fdatasync, image.fileno()))
                            flushed = image.tell()
            for flush in flushes:
                flush.result()  # a full disk may be reported only once
        superblock, rest = described.result()
        image.write(rest)
        image.seek(sif.file_system_offset(items))
        image.write(superblock)
        image.flush()
        sif.write_header(target, items, identity)
        os.fsync(image.fileno())


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() and not path.is_symlink() else ""
