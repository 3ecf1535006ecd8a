"""Work that runs on several threads. A task group owns its threads, their child processes and the first failure."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar, copy_context
from typing import Any, Generic, TypeVar

from torchkiln.system.errors import KilnError

T = TypeVar("T")

# A cancelled thread gets this long to unwind. One that waits for a silent server is then left behind.
_GRACE_SECONDS = 5
_current: ContextVar["TaskGroup | None"] = ContextVar("task group", default=None)


class Stopped(BaseException):
    """Unwinds a task whose work is no longer wanted. It ends at the group that failed, which raises the real cause."""


class TaskGroup:
    """Runs calls on at most `limit` threads, and waits for them at the end of its `with` block.

    The first failure, in a call or in the block, cancels the group and the groups inside it, and is raised at the end.
    Groups further out learn of it only through that exception.
    """

    def __init__(self, limit: int = 0) -> None:
        self._limit = limit
        self._guard = threading.RLock()
        self._queue: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._threads: list[threading.Thread] = []
        self._busy = 0
        self._cancel_actions: list[Callable[[], object]] = []
        self.failure: BaseException | None = None

    def __enter__(self) -> "TaskGroup":
        self._link_to_outer = on_cancel(lambda: self.cancel(Stopped()))
        self._link_to_outer.__enter__()
        self._token = _current.set(self)
        self._context = copy_context()  # a call belongs to this group, even if a task of an inner one starts it
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error:
            self.cancel(error)
        self.wait()
        deadline = time.monotonic() + _GRACE_SECONDS
        _current.reset(self._token)
        self._link_to_outer.__exit__(None, None, None)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        if self.failure and self.failure is not error:
            raise self.failure

    def start(self, call: Callable[[], T]) -> Future[T]:
        """Queue a call. Its future holds the value once the block has ended."""
        future: Future[T] = Future()
        with self._guard:
            self._queue.append((call, future))
            if not self._limit or self._busy < self._limit:
                self._busy += 1
                thread = threading.Thread(target=self._context.copy().run, args=[self._work], daemon=True)
                thread.start()
                self._threads.append(thread)
        return future

    def wait(self) -> None:
        """Wait until every call has ended or the group is cancelled. Ctrl-C cancels it."""
        try:
            for thread in self._threads:
                while thread.is_alive() and not self.failure:
                    thread.join(0.1)
        except KeyboardInterrupt as interrupt:
            self.cancel(interrupt)

    def cancel(self, cause: BaseException) -> None:
        """Record the first failure, and end the child processes and inner groups."""
        with self._guard:
            self.failure = self.failure or cause
            actions = list(self._cancel_actions)
        for action in actions:
            action()

    @contextmanager
    def on_cancel(self, action: Callable[[], object]) -> Iterator[None]:
        """Call `action` if the group is cancelled before the block ends."""
        with self._guard:
            self._cancel_actions.append(action)
        try:
            if self.failure:
                action()
            yield
        finally:
            with self._guard:
                self._cancel_actions.remove(action)

    def _work(self) -> None:
        while True:
            with self._guard:
                if self.failure or not self._queue:
                    self._busy -= 1
                    return
                call, future = self._queue.popleft()
            try:
                future.set_result(call())
            except BaseException as error:
                self.cancel(error)


@contextmanager
def on_cancel(action: Callable[[], object]) -> Iterator[None]:
    """Call `action` if the current group, where there is one, is cancelled before the block ends."""
    group = _current.get()
    with group.on_cancel(action) if group else nullcontext():
        yield


def stop_if_asked() -> None:
    """Raise `Stopped` if the current group is cancelled. A long loop calls this now and then."""
    if (group := _current.get()) and group.failure:
        raise Stopped


def in_parallel(calls: Sequence[Callable[[], T]], limit: int = 0) -> list[T]:
    """Make the calls in a task group, and return their values in order."""
    if len(calls) < 2 or limit == 1:
        return [call() for call in calls]
    with TaskGroup(limit) as group:
        futures = [group.start(call) for call in calls]
    return [future.result() for future in futures]


@contextmanager
def head_start(call: Callable[[], object]) -> Iterator[None]:
    """Make a call on another thread during the block, and wait for it at the end, even if the block fails.

    This is for work that keeps its result and is asked for again, so its errors are left for that second call.
    """

    def attempt() -> None:
        with suppress(KilnError, OSError):
            call()

    with TaskGroup() as group:
        group.start(attempt)
        try:
            yield
        except Exception:
            group.wait()
            raise


class InOrder(Generic[T]):
    """Takes named values in any order and from any thread, and passes them on in the order of `names`."""

    def __init__(self, names: Sequence[str], pass_on: Callable[[T], None]) -> None:
        self._names, self._pass_on = deque(names), pass_on
        self._early: dict[str, T] = {}
        self._guard = threading.Lock()

    def put(self, name: str, value: T) -> None:
        with self._guard:
            self._early[name] = value
            while self._names and self._names[0] in self._early:
                self._pass_on(self._early.pop(self._names.popleft()))
