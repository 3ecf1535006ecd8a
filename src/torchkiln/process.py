"""Child processes. Nothing else in the package imports subprocess."""

import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from torchkiln.errors import ToolFailed, Unavailable

Argv = Sequence[str | Path]


@dataclass(frozen=True)
class Finished:
    code: int
    stdout: str
    stderr: str

    @property
    def tail(self) -> str:
        """The last lines of the output, where tools explain a failure."""
        return "\n".join((self.stderr.strip() or self.stdout.strip()).splitlines()[-15:])

    def require(self, what: str, hint: str = "") -> "Finished":
        if self.code != 0:
            raise ToolFailed(f"{what} failed with exit code {self.code}", hint, self.tail)
        return self


def capture(
    argv: Argv,
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    on_line: Callable[[str], None] | None = None,
) -> Finished:
    """Run a tool and keep its output. If we are interrupted, it ends with all of its children."""
    pipe = subprocess.PIPE
    child = _start(argv, env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True)
    with child, ThreadPoolExecutor(1) as pool:
        try:
            stderr = pool.submit(_drain, child.stderr, None)
            stdout = _drain(child.stdout, on_line)
            return Finished(_exit_code(child.wait()), stdout, stderr.result())
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            raise


def hand_over(argv: Argv, *, env: Mapping[str, str] | None = None, cwd: Path | None = None) -> int:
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


def _start(argv: Argv, env: Mapping[str, str] | None, **options: Any) -> "subprocess.Popen[str]":
    try:
        return subprocess.Popen(argv, env=env, encoding="utf-8", errors="replace", **options)
    except OSError as error:
        hint = "check that it exists and that its file system allows running programs"
        raise Unavailable(f"cannot start {argv[0]}: {error.strerror}", hint) from error


def _drain(stream: IO[str] | None, on_line: Callable[[str], None] | None) -> str:
    lines = []
    for line in stream or ():
        lines.append(line)
        if on_line:
            on_line(line.strip())
    return "".join(lines)


def _exit_code(status: int) -> int:
    """The code that a shell would report, 128 + N after signal N."""
    return 128 - status if status < 0 else status
