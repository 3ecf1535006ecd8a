"""The cache: its folders, its working space, and the locks that let several runs share it."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from torchkiln.system.claims import scratch, try_lock
from torchkiln.system.files import fingerprint
from torchkiln.system.reporter import Reporter
from torchkiln.system.tasks import stop_if_asked


class Bucket(Enum):
    """A folder of the cache. Users may keep other things there, so ours are known by the pattern of their names."""

    DOWNLOADS = "downloads", "downloads", r"[0-9a-f]{64}"
    LAYERS = "layers", "packed packages", r"\.?[0-9a-f]{64}\.(layer|python).*"
    WHEELS = "wheels", "packages built from source", r"[0-9a-f]{64}"
    BASES = "bases", "base images", r"[0-9a-f]{24}\.sif|[0-9a-f]{64}(-\w+)?\.json"
    UNPACKED = "unpacked", "unpacked OCI archives", r"[0-9a-f]{24}"
    GIT = "git", "git checkouts", r"[0-9a-f]{16}"
    PROVIDES = "provides", "package listings", r"[0-9a-f]{64}\.json"
    PINS = "pins", "locks solved at first use", r"[0-9a-f]{64}\.yml"
    NOTES = "notes", "cached results", r"[0-9a-f]{64}\.json"
    EXTRAS = "extras", "packages of --with", r"[0-9a-f]{24}"
    DIGESTS = "digests", "digests of inputs", r"[0-9a-f]{64}\.json"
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

    def lock_path(self, path: Path) -> AbstractContextManager[None]:
        """Keep other torchkiln processes away from a path, waiting for any that is working on it."""
        name = self.root / "guards" / fingerprint(str(path.resolve()))[:16]
        return self._wait(lambda: try_lock(name), f"that is working on {path}")

    def shared_lock(self) -> AbstractContextManager[None]:
        """Keep `clean` away. Any number of builds may hold this lock at once."""
        return self._wait(lambda: self.try_lock_all(shared=True), f"that is cleaning the cache {self.root}")

    def try_lock_all(self, *, shared: bool = False) -> AbstractContextManager[str]:
        """Try once to lock the whole cache. Yield who is in the way, which is nobody ("") if the lock is now held."""
        return try_lock(self.root / "guards/cache", shared=shared)

    @contextmanager
    def _wait(self, attempt: Callable[[], AbstractContextManager[str]], doing: str) -> Iterator[None]:
        for tries in itertools.count():
            with attempt() as rival:
                if not rival:
                    yield
                    return
            if tries == 1:  # two that came at the same moment both step back once
                self.reporter.note(f"waiting for another torchkiln {doing} ({rival})")
            stop_if_asked()
            time.sleep(random.uniform(0.05, 0.5))
