"""The download cache. Files are kept under their sha256, and checked against it at every use."""

import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path

import requests

from torchkiln.cache import Bucket, Cache
from torchkiln.errors import InputError, Unavailable
from torchkiln.files import CHUNK, sha256_file
from torchkiln.net.http import Http, explain, no_answer
from torchkiln.net.mirrors import MIRROR_HINT
from torchkiln.net.urls import redact
from torchkiln.process import in_parallel, stop_if_asked
from torchkiln.reporter import Bar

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
        downloader = Downloader(http, cache.path(Bucket.DOWNLOADS), artifacts, work, offline)
        if downloader.missing:
            downloader.bar = stage.enter_context(cache.reporter.stage(label, in_bytes=True))
            downloader.when_done = stage.close  # the bar ends with the last download, though the block may go on
        yield downloader


class Downloader:
    """Its methods may be called from any thread."""

    def __init__(self, http: Http, store: Path, artifacts: Sequence[Artifact], work: Path, offline: bool) -> None:
        self._http, self._store, self.work, self.offline = http, store, work, offline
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
        """This has the size of each missing file, or 0 if its server does not say."""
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
                if not (path.is_file() and sha256_file(path) == artifact.sha256):
                    if self.offline:
                        raise _not_cached([artifact])
                    with self._connections:
                        path = self._download(artifact)
                self._verified[artifact] = path
                if all(each in self._verified for each in self.missing):
                    self.when_done()
            return self._verified[artifact]

    def _ask_size(self, artifact: Artifact) -> int:
        return self._http.size(self._address(artifact))

    def _cached(self, artifact: Artifact) -> Path:
        return self._store / artifact.sha256 / artifact.filename

    def _download(self, artifact: Artifact) -> Path:
        url = self._address(artifact)
        draft = self.work / f"{artifact.sha256}-{artifact.filename}"
        problem: Exception | None = None
        found = ""
        for _ in range(_ATTEMPTS):
            try:
                previous, found = found, self._save(artifact, url, draft)
            except requests.RequestException as error:
                problem = no_answer(url, explain(error))
                continue
            if artifact.sha256 in (found, ""):
                (self._store / found).mkdir(parents=True, exist_ok=True)
                return draft.replace(self._store / found / artifact.filename)
            problem = _wrong_hash(artifact, found)
            if found == previous:  # the same bytes twice: not an accident on the way
                break
        assert problem is not None
        raise problem

    def _save(self, artifact: Artifact, url: str, draft: Path) -> str:
        stop_if_asked()
        digest = hashlib.sha256()
        with self._http.get(url, stream=True) as response:
            if not response.ok:
                raise Unavailable(f"cannot download {redact(url)}: HTTP {response.status_code}", MIRROR_HINT)
            if artifact in self._counted:
                self._counted.remove(artifact)
            else:
                self.bar.extend(int(response.headers.get("Content-Length", 0)))
            with draft.open("wb") as file:
                for chunk in response.iter_content(CHUNK):
                    stop_if_asked()
                    file.write(chunk)
                    digest.update(chunk)
                    self.bar.advance(len(chunk))
        return digest.hexdigest()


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
