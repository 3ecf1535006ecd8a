"""Packing a root folder into a SIF."""

import json
import os
from pathlib import Path

from torchkiln import process
from torchkiln.files import overwrite
from torchkiln.image import sif
from torchkiln.image.manifest import MANIFEST_FILE, Manifest
from torchkiln.project import Project

# Level 1 packs several times faster than gzip's default, for an image a few percent larger.
_LEVELS = {"gzip": "1", "zstd": "3"}
_MEMORY = "512M"


def pack_sif(project: Project, mksquashfs: Path, root: Path, manifest: Manifest, target: Path) -> None:
    assert manifest.compress
    items = _describe(root, manifest)
    argv: process.Argv = [
        *(mksquashfs, root, target, "-noappend", "-offset", str(sif.file_system_offset(items))),
        *("-comp", manifest.compress, "-Xcompression-level", _LEVELS[manifest.compress]),
        *("-all-root", "-all-time", "0", "-mkfs-time", "0", "-no-xattrs", "-no-hardlinks"),
        # Whatever the builder's umask was, every user can read the image.
        *("-root-mode", "755", "-force-dir-mode", "755", "-force-file-mode", "u+rw,go=u,go-w"),
        *("-processors", str(project.jobs), "-mem", _MEMORY, "-percentage", "-quiet", "-exit-on-error"),
    ]
    env = {name: value for name, value in os.environ.items() if name != "SOURCE_DATE_EPOCH"}
    with project.reporter.stage("Packing", 100) as bar:
        shown = 0

        def follow(line: str) -> None:
            nonlocal shown
            if line.isdigit():
                bar.advance(int(line) - shown)
                shown = int(line)

        done = process.capture(argv, env=env, on_line=follow)
        done.require("packing the image", "if the disk is full, TORCHKILN_OUT_DIR moves the images")
    sif.write_header(target, items, manifest.id)


def _describe(root: Path, manifest: Manifest) -> list[sif.Item]:
    """What `apptainer inspect` and `torchkiln inspect` read without mounting the image."""
    folder = root / ".singularity.d"
    labels = json.loads(_text(folder / "labels.json") or "{}") | manifest.labels
    definition = "Bootstrap: scratch\n# Assembled by torchkiln from the locks in /opt/env/share/torchkiln/lock.\n"
    overwrite(folder / "labels.json", json.dumps(labels, indent=2) + "\n")
    overwrite(folder / "Singularity", definition)
    attributes = {
        "labels": labels,
        "deffile": definition,
        "environment": {f"/{p.relative_to(root)}": _text(p) for p in sorted(folder.glob("env/9[016]-*"))},
        "runscript": _text(folder / "runscript"),
        "test": _text(folder / "test"),
        "helpfile": _text(folder / "runscript.help"),
    }
    metadata = json.dumps({"data": {"attributes": attributes}, "type": "container"})
    return [
        sif.Item(sif.DEFINITION, "", definition.encode()),
        sif.Item(sif.JSON, "inspect-metadata.json", metadata.encode()),
        sif.Item(sif.JSON, MANIFEST_FILE, manifest.to_json().encode()),
    ]


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() and not path.is_symlink() else ""
