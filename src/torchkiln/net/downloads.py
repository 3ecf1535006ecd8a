"""The download cache. Files are kept under their sha256, and checked against it at every use."""

import hashlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

import requests

from torchkiln.errors import InputError, Unavailable
from torchkiln.files import CHUNK, sha256_file
from torchkiln.net.http import explain, no_answer
from torchkiln.net.mirrors import MIRROR_HINT
from torchkiln.net.urls import redact
from torchkiln.project import Project
from torchkiln.reporter import Bar

_CONNECTIONS = 6
_ATTEMPTS = 3


@dataclass(frozen=True)
class Artifact:
    filename: str
    sha256: str
    """Empty while locking a file whose index gives no hash."""
    locate: Callable[[], str] = field(compare=False)
    """Finds the address, which may take a request; not called for a cached file."""
    locked_in: str = field(compare=False)


def fetch(project: Project, artifacts: Sequence[Artifact], label: str, *, offline: bool = False) -> list[Path]:
    """The verified local file of each artifact, in order. Its folder is named after its sha256."""
    if not artifacts:
        return []
    with project.scratch() as work, project.reporter.stage(label, in_bytes=True) as bar:
        downloader = _Downloader(project, work, bar)
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            try:
                jobs = {pool.submit(downloader.provide, a, offline): a for a in dict.fromkeys(artifacts)}
                found = {jobs[job]: path for job in as_completed(jobs) if (path := job.result())}
            finally:
                downloader.stop.set()
                pool.shutdown(cancel_futures=True)
    if missing := sorted(artifact.filename for artifact in artifacts if artifact not in found):
        message = f"--offline, but the cache lacks {len(missing)} of the files: {', '.join(missing)}"
        raise Unavailable(message, "build once on a machine with a network and the same TORCHKILN_CACHE")
    return [found[artifact] for artifact in artifacts]


class _Downloader:
    def __init__(self, project: Project, work: Path, bar: Bar) -> None:
        self.project = project
        self.work = work
        self.bar = bar
        self.stop = threading.Event()

    def provide(self, artifact: Artifact, offline: bool) -> Path | None:
        store = self.project.settings.cache / "downloads"
        cached = store / artifact.sha256 / artifact.filename
        if cached.is_file() and sha256_file(cached) == artifact.sha256:
            return cached
        if offline:
            return None
        url = artifact.locate()
        draft = self.work / f"{artifact.sha256}-{artifact.filename}"
        problem: Exception | None = None
        found = ""
        for _ in range(_ATTEMPTS):
            try:
                previous, found = found, self._save(url, draft)
            except requests.RequestException as error:
                problem = no_answer(url, explain(error))
                continue
            if self.stop.is_set():
                return None
            if artifact.sha256 in (found, ""):
                (store / found).mkdir(parents=True, exist_ok=True)
                return draft.replace(store / found / artifact.filename)
            problem = _wrong_hash(artifact, found)
            if found == previous:  # the same bytes twice: not an accident on the way
                break
        assert problem is not None
        raise problem

    def _save(self, url: str, draft: Path) -> str:
        digest = hashlib.sha256()
        with self.project.http.get(url, stream=True) as response:
            if not response.ok:
                raise Unavailable(f"cannot download {redact(url)}: HTTP {response.status_code}", MIRROR_HINT)
            self.bar.extend(int(response.headers.get("Content-Length", 0)))
            with draft.open("wb") as file:
                for chunk in response.iter_content(CHUNK):
                    if self.stop.is_set():
                        break
                    file.write(chunk)
                    digest.update(chunk)
                    self.bar.advance(len(chunk))
        return digest.hexdigest()


def _wrong_hash(artifact: Artifact, found: str) -> InputError:
    return InputError(
        f"{artifact.filename} does not have the sha256 that is locked for it ({artifact.locked_in})",
        "if the lock was edited, restore it or lock again with --upgrade; if not, distrust the mirror",
        f"locked:     {artifact.sha256}\ndownloaded: {found}",
    )
