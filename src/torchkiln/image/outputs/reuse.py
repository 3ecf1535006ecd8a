"""Taking a plain environment's unchanged files from its last build, as hard links."""

import os
import stat
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from torchkiln.image.assembly import RECORDS_LAYER
from torchkiln.image.formats.file import File
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.manifest import ENVIRONMENT
from torchkiln.system.errors import InputError
from torchkiln.system.files import write_atomic
from torchkiln.system.records import Record, read_record

# A link is as old as its file, and clusters purge old files from their scratch disks.
_OLDEST_SECONDS = 7 * 24 * 3600


class LastBuild(Record):
    folder: str = ""
    mtime: int
    """All of its files were given this time, so one with another has been edited."""
    layers: dict[str, str] = {}  # noqa: RUF012
    """Each layer has the name of its cached file here, which is a hash of all that it is made from."""
    contested: frozenset[str] = frozenset()
    """Several layers had these files."""


class Reuse:
    def __init__(self, builds: Path, name: str, tree: Tree) -> None:
        self._record, self._tree = builds / f".{name}.env.json", tree
        self._last = LastBuild(mtime=int(time.time()))
        with suppress(InputError):
            last = read_record(LastBuild, self._record, "", "")
            if time.time() - last.mtime < _OLDEST_SECONDS and (builds / last.folder).is_dir():
                self._last = last
        named = zip(tree.names, tree.layers, strict=True)
        self._layers = {name: layer.file.name for name, layer in named if name != RECORDS_LAYER}
        self._unchanged = {name for name, _ in self._layers.items() & self._last.layers.items()}
        self._folder = str(builds / self._last.folder)

    @property
    def mtime(self) -> int:
        return self._last.mtime

    def link(self, file: File, target: Path) -> bool:
        """Link the last build's copy of a file to `target` if that is the same, and return whether it was."""
        if file.layer in self._unchanged and file.path not in self._last.contested:
            old = self._folder + file.path.removeprefix(ENVIRONMENT)
            with suppress(OSError):
                found = os.lstat(old)
                same_mode = (found.st_mode & stat.S_IXUSR) == (file.mode & stat.S_IXUSR)
                if (
                    stat.S_ISREG(found.st_mode)
                    and same_mode
                    and (found.st_size, found.st_mtime) == (file.size, self.mtime)
                ):
                    os.link(old, target)
                    return True
        return False

    def record(self, build: Path) -> None:
        paths = Counter(entry.path for layer in self._tree.layers for entry in layer.entries if entry.size)
        contested = frozenset(path for path, count in paths.items() if count > 1)
        last = LastBuild(folder=build.name, mtime=self.mtime, layers=self._layers, contested=contested)
        write_atomic(self._record, last.to_json())
