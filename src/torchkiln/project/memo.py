"""Answers that are slow to find and seldom change, kept in the cache so that commands start sooner."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from torchkiln import __version__
from torchkiln.project.model import Project
from torchkiln.system import watching
from torchkiln.system.cache import Bucket
from torchkiln.system.files import fingerprint, write_atomic

T = TypeVar("T")


def memoize_on_disk(project: Project, question: object, find: Callable[[], T], *, watch: Path | None = None) -> T:
    """Return the last answer to this question, or find one. Both must fit into JSON.

    With `watch`, the answer holds until that folder changes, or any file or folder that `find` has read.
    """
    entry = project.cache.path(Bucket.NOTES) / f"{fingerprint([__version__, question])}.json"
    with suppress(OSError, ValueError, KeyError):
        with watching.unwatched():
            kept = json.loads(entry.read_bytes())
        if watching.are_unchanged(kept["states"]):
            watching.watch(*kept["states"])
            answer: T = kept["answer"]
            return answer
    if watch:
        with watching.watching() as states:
            watching.watch(watch)
            answer = find()
            # A new file changes its folder, so what was looked for in vain is covered too.
            watching.watch(*(Path(path).parent for path in states.keys() - {str(watch)}))
    else:
        with watching.unwatched():
            answer, states = find(), {}
    with suppress(OSError), watching.unwatched():  # the cache may be read-only here
        write_atomic(entry, json.dumps({"answer": answer, "states": states}))
    return answer
