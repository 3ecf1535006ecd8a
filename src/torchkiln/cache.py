"""The cache: its folders, its working space, and the locks that let several runs share it."""

import fcntl
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from torchkiln.files import fingerprint, flock, scratch
from torchkiln.reporter import Reporter


class Bucket(Enum):
    """A folder of the cache. Users may keep other things there, so ours are known by the pattern of their names."""

    DOWNLOADS = "downloads", "downloads", r"[0-9a-f]{64}"
    LAYERS = "layers", "packed packages", r"\.?[0-9a-f]{64}\.layer.*"
    BASES = "bases", "base images", r"[0-9a-f]{24}\.sif|[0-9a-f]{64}\.json"
    GIT = "git", "git checkouts", r"[0-9a-f]{16}"
    PROVIDES = "provides", "package listings", r"[0-9a-f]{64}\.json"
    TOOL_CACHES = "tool-caches", "the tools' caches", r".+"
    TOOLCHAIN = "toolchain", "toolchain", r"[0-9a-f]{12}"

    def __init__(self, folder: str, title: str, pattern: str) -> None:
        self.folder, self.title, self.pattern = folder, title, pattern


@dataclass(frozen=True)
class Cache:
    root: Path
    reporter: Reporter

    def path(self, bucket: Bucket) -> Path:
        return self.root / bucket.folder

    @property
    def work(self) -> Path:
        """Working space is in the cache because /tmp is often small or held in memory."""
        return self.root / "work"

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch(self.work)

    @contextmanager
    def lock_path(self, path: Path) -> Iterator[None]:
        """Keep other torchkiln processes away from a path, waiting for any that is working on it."""
        guard = self.root / "guards" / fingerprint(str(path.resolve()))[:16]
        with flock(guard, fcntl.LOCK_EX | fcntl.LOCK_NB) as held:
            if held:
                yield
                return
        self.reporter.note(f"waiting for another torchkiln that is working on {path}")
        with flock(guard, fcntl.LOCK_EX):
            yield

    def shared_lock(self) -> AbstractContextManager[bool]:
        """Keep `clean` away. Any number of builds may hold this lock at once."""
        return flock(self.root / "guards/cache", fcntl.LOCK_SH)

    def exclusive_lock(self) -> AbstractContextManager[bool]:
        """Try to lock the cache exclusively, and yield whether that succeeded."""
        return flock(self.root / "guards/cache", fcntl.LOCK_EX | fcntl.LOCK_NB)
