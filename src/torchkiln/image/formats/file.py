"""One file of an image, whichever format holds it."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from torchkiln.system.files import read_chunks


@dataclass(frozen=True, slots=True)
class File:
    """A regular file, a folder or a symbolic link. Its content is read only when `chunks` is called."""

    path: str
    mode: int
    size: int = 0
    target: str = ""
    chunks: Callable[[], Iterable[bytes]] = tuple
    layer: str = ""

    def read(self) -> bytes:
        return b"".join(self.chunks())

    @property
    def public_mode(self) -> int:
        """Return the mode that lets every user read the file, whatever the umask was when it was made."""
        if stat.S_ISDIR(self.mode):
            return stat.S_IFDIR | (0o1777 if self.mode & stat.S_ISVTX else 0o755)
        return self.mode if self.target else stat.S_IFREG | (0o755 if self.mode & stat.S_IXUSR else 0o644)

    def with_content(self, content: bytes) -> "File":
        return replace(self, size=len(content), chunks=lambda: [content])


def walk_folder(folder: Path, within: str = "") -> Iterator[File]:
    """Yield what a folder holds, in a fixed order. Devices and the like are left out."""
    with os.scandir(folder) as listing:
        found = sorted(listing, key=lambda each: os.fsencode(each.name))
    for each in found:
        path, status = within + each.name, each.stat(follow_symlinks=False)
        if each.is_symlink():
            yield File(path, status.st_mode, target=os.readlink(each.path))  # noqa: PTH115  # Path would tidy it
        elif each.is_dir():
            yield File(path, status.st_mode)
            yield from walk_folder(folder / each.name, f"{path}/")
        elif each.is_file():
            yield File(path, status.st_mode, status.st_size, chunks=partial(read_chunks, folder / each.name))
