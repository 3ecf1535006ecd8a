"""Saying what a long wait is for. Code that has no reporter at hand can use this; the CLI shows its log."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 3.0
log = logging.getLogger(__name__)
log.setLevel(logging.INFO)


@contextmanager
def if_slow(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` once if the block lasts more than a few seconds."""
    timer = threading.Timer(PATIENCE_SECONDS, action)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    with if_slow(lambda: log.info("waiting for %s", what)):
        yield
