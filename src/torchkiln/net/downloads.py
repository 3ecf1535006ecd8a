"""The download cache. Files are kept under their sha256, and checked against it at every use."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from tempfile import mkdtemp

from torchkiln.net.http import Http
from torchkiln.net.transfer import transfer
from torchkiln.system.cache import Bucket, Cache
from torchkiln.system.errors import InputError, Unavailable
from torchkiln.system.files import sha256_file
from torchkiln.system.reporter import Bar
from torchkiln.system.tasks import in_parallel

CONNECTIONS = 6
_ATTEMPTS = 3


@dataclass(frozen=True)
class Artifact:
    filename: str
    sha256: str
    """This is empty while locking a file whose index gives no hash."""
    locate: Callable[[], str] = field(compare=False)
    """This finds the address, which may take a request. It is not called for a cached file."""
    locked_in: str = field(compare=False)


def fetch(http: Http, cache: Cache, artifacts: Sequence[Artifact], label: str, *, offline: bool = False) -> list[Path]:
    """Return the verified local file of each artifact, in order. Its folder is named after its sha256."""
    with downloading(http, cache, artifacts, label, offline=offline) as downloader:
        return downloader.get_all(artifacts)


@contextmanager
def downloading(
    http: Http, cache: Cache, artifacts: Sequence[Artifact], label: str, *, offline: bool
) -> Iterator["Downloader"]:
    """Yield a downloader that fetches these artifacts as they are asked for."""
    with cache.scratch() as work, ExitStack() as stage:
        downloader = Downloader(http, cache, artifacts, work, offline)
        if downloader.missing:
            downloader.bar = stage.enter_context(cache.reporter.stage(label, in_bytes=True))
            downloader.when_done = stage.close  # the bar ends with the last download, though the block may go on
        yield downloader


class Downloader:
    """Its methods may be called from any thread."""

    def __init__(self, http: Http, cache: Cache, artifacts: Sequence[Artifact], work: Path, offline: bool) -> None:
        self._http, self._cache, self.work, self.offline = http, cache, work, offline
        self._store = cache.path(Bucket.DOWNLOADS)
        self.bar = Bar()
        self.when_done: Callable[[], None] = lambda: None
        self._guards = {artifact: threading.Lock() for artifact in artifacts}
        self._connections = threading.Semaphore(CONNECTIONS)
        self._address = lru_cache(None)(lambda artifact: artifact.locate())
        self._verified: dict[Artifact, Path] = {}
        self._counted: set[Artifact] = set()
        """The bar's total holds these already."""
        self.missing = [artifact for artifact in self._guards if not self._cached(artifact).is_file()]
        if offline and self.missing:
            raise _not_cached(self.missing)

    @cached_property
    def _announced(self) -> dict[Artifact, int]:
        """Return the size of each missing file, or 0 if its server does not say."""
        asked = [partial(self._ask_size, artifact) for artifact in self.missing]
        sizes = in_parallel(asked, 2 * CONNECTIONS)
        self.bar.extend(sum(sizes))
        self._counted = {artifact for artifact, size in zip(self.missing, sizes, strict=True) if size}
        return dict(zip(self.missing, sizes, strict=True))

    @property
    def missing_bytes(self) -> int:
        return sum(self._announced.values())

    def size(self, artifact: Artifact) -> int:
        return self._announced[artifact] if artifact in self._announced else self._cached(artifact).stat().st_size

    def get_all(self, artifacts: Sequence[Artifact]) -> list[Path]:
        return in_parallel([partial(self.get, artifact) for artifact in artifacts], CONNECTIONS)

    def get(self, artifact: Artifact) -> Path:
        with self._guards[artifact]:
            if artifact not in self._verified:
                path = self._cached(artifact)
                if not self._is_cached(artifact):
                    if self.offline:
                        raise _not_cached([artifact])
                    with self._connections:
                        path = self._download(artifact)
                self._verified[artifact] = path
                if all(each in self._verified for each in self.missing):
                    self.when_done()
            return self._verified[artifact]

    def _ask_size(self, artifact: Artifact) -> int:
        return int(self._http.head(self._address(artifact)).get("Content-Length", 0))

    def _cached(self, artifact: Artifact) -> Path:
        return self._store / artifact.sha256 / artifact.filename

    def _is_cached(self, artifact: Artifact) -> bool:
        return self._cached(artifact).is_file() and sha256_file(self._cached(artifact)) == artifact.sha256

    def _download(self, artifact: Artifact) -> Path:
        if not artifact.sha256:  # with no hash to check it by, a part from an earlier run cannot be used
            return self._download_to(artifact, Path(mkdtemp(dir=self.work), "part"))
        path = self._cached(artifact)
        with self._cache.lock_path(path):
            if self._is_cached(artifact):  # another run has just fetched it
                return path
            path.parent.mkdir(parents=True, exist_ok=True)
            return self._download_to(artifact, path.with_name(f".{path.name}.part"))

    def _download_to(self, artifact: Artifact, draft: Path) -> Path:
        url, found = self._address(artifact), ""
        for _ in range(_ATTEMPTS):
            previous, found = found, transfer(self._http, url, draft, self.bar, counted=artifact in self._counted)
            self._counted.discard(artifact)
            if artifact.sha256 in (found, ""):
                (self._store / found).mkdir(parents=True, exist_ok=True)
                return draft.replace(self._store / found / artifact.filename)
            draft.unlink()
            if found == previous:  # the same bytes twice: not an accident on the way
                break
        raise _wrong_hash(artifact, found)


def _not_cached(artifacts: Sequence[Artifact]) -> Unavailable:
    names = sorted(artifact.filename for artifact in artifacts)
    message = f"--offline, but the cache lacks {len(names)} of the files: {', '.join(names)}"
    return Unavailable(message, "build once on a machine with a network and the same TORCHKILN_CACHE")


def _wrong_hash(artifact: Artifact, found: str) -> InputError:
    return InputError(
        f"{artifact.filename} does not have the sha256 that is locked for it ({artifact.locked_in})",
        "if the lock was edited, restore it or lock again with --upgrade; if not, distrust the mirror",
        f"locked:     {artifact.sha256}\ndownloaded: {found}",
    )
