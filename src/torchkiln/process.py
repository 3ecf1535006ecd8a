"""Child processes. Nothing else in the package imports subprocess."""

import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

from torchkiln.errors import KilnError, ToolFailed, Unavailable

Argv = Sequence[str | Path]
T = TypeVar("T")

# Ctrl-C and errors reach one thread; these let it end what the others have started.
_running: set["subprocess.Popen[str]"] = set()
_failures: list[BaseException] = []
_GRACE_SECONDS = 5


class Stopped(BaseException):
    """Unwinds a thread whose work is no longer wanted."""


@dataclass(frozen=True)
class ProcessResult:
    code: int
    stdout: str
    stderr: str

    @property
    def tail(self) -> str:
        """This is the last lines of the output, where tools explain a failure."""
        return "\n".join((self.stderr.strip() or self.stdout.strip()).splitlines()[-15:])

    def require(self, what: str, hint: str = "") -> "ProcessResult":
        if self.code != 0:
            raise ToolFailed(f"{what} failed with exit code {self.code}", hint, self.tail)
        return self


def capture(
    argv: Argv,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
    merge_stderr: bool = False,
    time_limit: float | None = None,
) -> ProcessResult:
    """Run a tool and keep its output. At the time limit, or if we are interrupted, it ends with all of its children."""
    pipe, errors = subprocess.PIPE, subprocess.STDOUT if merge_stderr else subprocess.PIPE
    child = _start(argv, env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=pipe, stderr=errors, start_new_session=True)
    with child, ThreadPoolExecutor(1) as pool:
        _running.add(child)
        timer = threading.Timer(time_limit or 0, _kill, [child])
        try:
            if time_limit:
                timer.start()
            stop_if_asked()
            stderr = pool.submit(_drain, child.stderr, None)
            stdout = _drain(child.stdout, on_line)
            return ProcessResult(_exit_code(child.wait()), stdout, stderr.result())
        except BaseException:
            _kill(child)
            raise
        finally:
            timer.cancel()
            _running.discard(child)


@contextmanager
def run_in_background(argv: Argv) -> Iterator[None]:
    """Keep a silent helper running for as long as the block lasts."""
    quiet = subprocess.DEVNULL
    with _start(argv, None, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True) as child:
        try:
            yield
        finally:
            _kill(child)


def in_parallel(calls: Sequence[Callable[[], T]], at_once: int = 0) -> list[T]:
    """Return each call's value, in order. The first failure, or Ctrl-C, ends the others and their child processes."""
    if len(calls) < 2 or at_once == 1:
        return [call() for call in calls]
    values: dict[int, T] = {}
    waiting = deque(enumerate(calls))

    def work() -> None:
        while not _failures:
            try:
                number, call = waiting.popleft()
            except IndexError:
                return
            try:
                values[number] = call()
            except BaseException as error:
                _stop(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(at_once or len(calls), len(calls)))]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive() and not _failures:
                thread.join(0.1)
    except KeyboardInterrupt as error:
        _stop(error)
    if _failures:
        _raise_first_failure(threads)
    return [values[number] for number in range(len(calls))]


@contextmanager
def head_start(call: Callable[[], object]) -> Iterator[None]:
    """Make a call on another thread during the block, and wait for it at the end.

    This is for work that keeps its result and is asked for again, so its errors are left for that second call.
    """

    def work() -> None:
        with suppress(KilnError, OSError, Stopped):
            call()

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        try:
            yield
        except (Exception, Stopped):
            thread.join()
            raise
        thread.join()
    except KeyboardInterrupt as error:
        _stop(error)
        _raise_first_failure([thread])


def _raise_first_failure(threads: Sequence[threading.Thread]) -> NoReturn:
    """Give the threads time to unwind. One that waits for a silent server is left behind."""
    deadline, first = time.monotonic() + _GRACE_SECONDS, _failures[0]
    for thread in filter(threading.Thread.is_alive, threads):
        thread.join(max(0, deadline - time.monotonic()))
    if threading.current_thread() is threading.main_thread():
        _failures.clear()
    raise first


def stop_if_asked() -> None:
    """Unwind a long loop under `in_parallel` once its work is no longer wanted."""
    if _failures:
        raise Stopped


def _stop(cause: BaseException) -> None:
    _failures.append(cause)
    for child in list(_running):
        _kill(child)


def _kill(child: "subprocess.Popen[str]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)


def run_attached(argv: Argv, *, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> int:
    """Run a command on our own terminal and return its exit code."""
    child = _start(argv, env, cwd=cwd)
    # Ctrl-C reaches the child through the terminal; a scheduler's signals reach only us.
    previous = {signal.SIGINT: signal.signal(signal.SIGINT, signal.SIG_IGN)}
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        previous[number] = signal.signal(number, lambda received, _: child.send_signal(received))
    try:
        return _exit_code(child.wait())
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def set_for_libraries(variables: Mapping[str, str]) -> None:
    """Set variables for the compiled libraries in this process. Children get os.environ, which stays the user's."""
    for name, value in variables.items():
        os.putenv(name, value)


def _start(argv: Argv, env: Mapping[str, str] | None, **options: Any) -> "subprocess.Popen[str]":
    try:
        return subprocess.Popen(
            argv, env=os.environ if env is None else env, encoding="utf-8", errors="replace", **options
        )
    except OSError as error:
        hint = "check that it exists and that its file system allows running programs"
        raise Unavailable(f"cannot start {argv[0]}: {error.strerror}", hint) from error


def _drain(stream: IO[str] | None, on_line: Callable[[str], None] | None) -> str:
    lines = []
    for line in stream or ():
        lines.append(line)
        if on_line:
            on_line(line.rstrip())
    return "".join(lines)


def _exit_code(status: int) -> int:
    """Return the code that a shell would report, 128 + N after signal N."""
    return 128 - status if status < 0 else status
