"""Taking turns with other benchmarks, through locks in a folder that they share."""

from __future__ import annotations

import fcntl
import os
import time
from contextlib import ExitStack
from pathlib import Path

from .errors import BenchError

# An idle thread pool spins before it sleeps, which would slow whoever comes next.
_BRIEF_SPINS = {"KMP_BLOCKTIME": "5", "OPENBLAS_THREAD_TIMEOUT": "23"}
_SETTLING_SECONDS = 0.012


class Turns:
    """Holds the floor as a context. With no folder, there is no one to wait for."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._held = ExitStack()

    def __enter__(self) -> Turns:
        if self._folder:
            os.environ.update(_BRIEF_SPINS)
            try:
                # Whoever waits for the floor holds the door, so the one who has just had a turn cannot take the next.
                with Path(self._folder, "door").open("a") as door:
                    fcntl.flock(door, fcntl.LOCK_EX)
                    fcntl.flock(self._held.enter_context(Path(self._folder, "floor").open("a")), fcntl.LOCK_EX)
            except OSError as error:
                message = f"cannot take turns in {self._folder}: {error.strerror}"
                raise BenchError(message, "name a folder on this node") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def give_way(self) -> None:
        """Let the others go first."""
        if self._folder:
            time.sleep(_SETTLING_SECONDS)
            self._held.close()
            self.__enter__()
