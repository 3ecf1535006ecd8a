"""Folders in the cache that are made once, and made again if a purge or an accident has touched them."""

import os
from collections.abc import Callable
from pathlib import Path

from torchkiln.system.cache import Cache
from torchkiln.system.claims import scratch
from torchkiln.system.files import fingerprint, write_atomic


def keep_folder(cache: Cache, folder: Path, fill: Callable[[Path], None]) -> None:
    """Have `fill` make a folder, unless it is there and no file in it has been changed or removed since."""
    seal = folder.with_name(f"{folder.name}.seal")
    with cache.lock_path(folder):
        if seal.exists() and seal.read_bytes() == _state(folder):
            return
        with scratch(folder.parent) as work:
            fill(work / "new")
            if folder.exists():
                folder.rename(work / "damaged")
            (work / "new").rename(folder)
        write_atomic(seal, _state(folder))


def _state(folder: Path) -> bytes:
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        found = (os.lstat(f"{parent}/{name}") for name in sorted(names))
        files.append([parent, [(status.st_size, status.st_mtime_ns) for status in found]])
    return fingerprint(files).encode()
