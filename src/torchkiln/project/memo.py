"""Answers that are slow to find and seldom change, kept in the cache so that commands start sooner."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from torchkiln import __version__
from torchkiln.project.model import Project
from torchkiln.system.cache import Bucket
from torchkiln.system.files import fingerprint, write_atomic

T = TypeVar("T")

_watchers: list[set[str]] = []


def memoize_on_disk(project: Project, question: object, find: Callable[[], T], *, watch: Path | None = None) -> T:
    """Return the last answer to this question, or find one. Both must fit into JSON.

    With `watch`, the answer holds until that folder changes, or any file or folder that `find` has read.
    """
    note = project.cache.path(Bucket.NOTES) / f"{fingerprint([__version__, question])}.json"
    with suppress(OSError, ValueError, KeyError):
        kept = json.loads(note.read_bytes())
        if all(state_of(path) == state for path, state in kept["states"].items()):
            answer: T = kept["answer"]
            return answer
    with _paths_read() if watch else nullcontext(set[str]()) as paths:
        answer = find()
    # A new file changes its folder, so what was looked for in vain is covered too.
    watched = {str(watch), *paths, *(str(Path(path).parent) for path in paths - {str(watch)})} if watch else set()
    with suppress(OSError):  # the cache may be read-only here
        write_atomic(note, json.dumps({"answer": answer, "states": {path: state_of(path) for path in watched}}))
    return answer


def state_of(path: str | Path) -> list[int] | None:
    """Return what changes whenever a file or a folder does."""
    with suppress(OSError):
        found = Path(path).stat()
        return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]
    return None


@contextmanager
def _paths_read() -> Iterator[set[str]]:
    _listen()
    _watchers.append(paths := set[str]())
    try:
        yield paths
    finally:
        _watchers.pop()


@cache
def _listen() -> None:
    installed = (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib", str(Path(__file__).parents[1]), "/proc/", "/dev/")

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watchers and event in ("open", "os.scandir", "os.listdir") and isinstance(arguments[0], str | Path):
            path = os.path.abspath(arguments[0])  # noqa: PTH100
            if not path.startswith(installed):
                _watchers[-1].add(path)

    sys.addaudithook(hook)
