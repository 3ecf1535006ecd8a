"""Changing an image behind torchkiln's back."""

import shutil
from contextlib import contextmanager

from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.image.formats import sif


@contextmanager
def altered_copy(user, toolchain, source, target):
    """Yield a SIF's files as a folder, and afterwards pack them into a new SIF with the same header."""
    source, target, root, packed = (user.folder / name for name in (source, target, "root", "root.sqfs"))
    user.shell(toolchain / "unsquashfs", "-q", "-o", sif.file_system_start(source), "-d", root, source)
    yield root
    user.shell(toolchain / "mksquashfs", root, packed, "-comp", "zstd", "-Xcompression-level", "1", "-quiet")
    items = [sif.Item(sif.DEFINITION, "", sif.read_item(source, "1"))]
    for name in ("inspect-metadata.json", "manifest.json", "sbom.json"):
        items.append(sif.Item(sif.JSON, name, sif.read_item(source, name)))
    with target.open("wb") as file:
        file.write(bytes(sif.FILE_SYSTEM_START) + packed.read_bytes())
        sif.finish(file, items, "other", DEFAULT_PLATFORM)
    shutil.rmtree(root)
    packed.unlink()
