"""The folder that a command works in, with its settings, its reporter and its ways to the network."""

import fcntl
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from torchkiln.errors import Unavailable
from torchkiln.files import fingerprint, scratch
from torchkiln.limits import usable_cores
from torchkiln.reporter import Reporter
from torchkiln.settings import Settings

if TYPE_CHECKING:
    from torchkiln.net.http import Http
    from torchkiln.net.mirrors import Mirrors


@dataclass(frozen=True)
class Project:
    root: Path
    settings: Settings
    reporter: Reporter

    # The network code loads on first use: most commands need none of it, and it is slow to import.
    @cached_property
    def mirrors(self) -> "Mirrors":
        from torchkiln.net.mirrors import find_mirrors

        return find_mirrors(os.environ)

    @cached_property
    def http(self) -> "Http":
        from torchkiln.net.http import Http

        return Http(self.mirrors)

    @cached_property
    def jobs(self) -> int:
        """How many cores a build may keep busy."""
        return self.settings.jobs or usable_cores(os.environ)

    @property
    def tool_caches(self) -> Path:
        """For uv's, conda-lock's and Apptainer's own."""
        return self.settings.cache / "tool-caches"

    def label(self, path: Path) -> str:
        """A path as the user would type it here."""
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def relative(self, path: Path) -> str:
        """A path for a stored file: it holds on any machine that has the project."""
        return os.path.relpath(path, self.root)

    def scratch(self) -> AbstractContextManager[Path]:
        """Working space. It is in the cache because /tmp is often small or held in memory."""
        return scratch(self.settings.cache / "work")

    @contextmanager
    def exclusive(self, path: Path) -> Iterator[None]:
        """Keep other torchkiln processes away from a path, waiting for one that is at it."""
        guard = self.settings.cache / "guards" / fingerprint(str(path.resolve()))[:16]
        guard.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(guard)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            self.reporter.note(f"waiting for another torchkiln that is working on {self.label(path)}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()

    @contextmanager
    def using_cache(self) -> Iterator[None]:
        """Keep `clean` away. Any number of builds may hold this at once."""
        with self._cache_guard(fcntl.LOCK_SH):
            yield

    def cache_to_ourselves(self) -> AbstractContextManager[bool]:
        """False if a build is using it."""
        return self._cache_guard(fcntl.LOCK_EX | fcntl.LOCK_NB)

    @contextmanager
    def _cache_guard(self, how: int) -> Iterator[bool]:
        guard = self.settings.cache / "guards" / "cache"
        guard.parent.mkdir(parents=True, exist_ok=True)
        with guard.open("a+") as file:
            try:
                fcntl.flock(file, how)
                held = True
            except OSError as error:  # some file systems have no locks at all
                held = not isinstance(error, BlockingIOError)
            yield held


def require_supported_host() -> None:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        message = f"torchkiln locks and builds on Linux x86_64, not {platform.system()} {platform.machine()}"
        raise Unavailable(message, "run it on the cluster's login node")
