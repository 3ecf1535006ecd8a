"""Noticing which files an answer was worked out from, so that it can be kept until one of them changes.

`run` imports this before anything else, so it uses only the quickest parts of the standard library.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

State = list[int] | None

_watching: ContextVar[tuple[dict[str, State], ...]] = ContextVar("watching", default=())


def state_of(path: str | os.PathLike[str]) -> State:
    """Return what changes whenever a file or a folder does. One that is missing has None."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def are_unchanged(states: Mapping[str, State]) -> bool:
    return all(state_of(path) == state for path, state in states.items())


@contextmanager
def watching() -> Iterator[dict[str, State]]:
    """Yield the state of each path that the block opens, lists or passes to `watch`, as it was just before."""
    _listen()
    token = _watching.set((*_watching.get(), states := dict[str, State]()))
    try:
        yield states
    finally:
        _watching.reset(token)


@contextmanager
def unwatched() -> Iterator[None]:
    """Leave out what the block reads."""
    token = _watching.set(())
    try:
        yield
    finally:
        _watching.reset(token)


def watch(*paths: str | os.PathLike[str]) -> None:
    """Count paths among those that were read, for code that only asks whether they exist."""
    for states in _watching.get():
        for path in map(os.path.abspath, paths):
            if path not in states:
                states[path] = state_of(path)


@cache
def _listen() -> None:
    ours = os.path.dirname(os.path.dirname(__file__))
    installed = (f"{sys.prefix}/lib", f"{sys.base_prefix}/lib", ours, "/proc/", "/dev/")

    def hook(event: str, arguments: tuple[object, ...]) -> None:
        is_a_read = event in ("open", "os.scandir", "os.listdir") and _watching.get()
        if is_a_read and isinstance(path := arguments[0], str | os.PathLike):
            watch(*([] if os.path.abspath(path).startswith(installed) else [path]))

    sys.addaudithook(hook)
