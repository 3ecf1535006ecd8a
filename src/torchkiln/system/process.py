"""Child processes. Nothing else in the package imports subprocess."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from torchkiln.system.errors import ToolFailed, Unavailable
from torchkiln.system.tasks import on_cancel, stop_if_asked

Argv = Sequence[str | Path]


@dataclass(frozen=True)
class ProcessResult:
    code: int
    stdout: str
    stderr: str

    @property
    def tail(self) -> str:
        """Return the last lines of the output, where tools explain a failure."""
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
    with child, ThreadPoolExecutor(1) as pool, on_cancel(lambda: _kill(child)):
        timer = threading.Timer(time_limit or 0, _kill, [child])
        try:
            if time_limit:
                timer.start()
            stderr = pool.submit(_drain, child.stderr, None)
            stdout = _drain(child.stdout, on_line)
            result = ProcessResult(_exit_code(child.wait()), stdout, stderr.result())
            stop_if_asked()  # a tool that was killed for that reason has not failed
            return result
        except BaseException:
            _kill(child)
            raise
        finally:
            timer.cancel()


def capture_words(argv: Argv, *, env: Mapping[str, str]) -> ProcessResult:
    """Run a quick tool that prints paths and arguments, and keep every byte of them."""
    done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return ProcessResult(done.returncode, os.fsdecode(done.stdout), os.fsdecode(done.stderr))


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
