"""Jobs in child processes, so that a crash or a hang is a fact like any other."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable, Sequence

Tell = Callable[[str, object], None]

# Generous: a first import from a cold parallel file system can take minutes.
TIME_LIMIT = 300
_MARK = "torchkiln-child "


def ask(job: str, arguments: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Run a job in a child, and return what it told. If it did not finish, `ended` says why."""
    return ask_together(job, [arguments], seconds)[0][0]


def ask_together(job: str, each: Sequence[dict[str, Any]], seconds: float) -> list[tuple[dict[str, Any], str]]:
    """Start the children at once, and return what each told and all that it printed."""
    # -u: a C library's last lines would be lost in its buffer.
    start = [sys.executable, "-u", str(Path(__file__).parent), "child", job]
    ends = run_together([[*start, json.dumps(arguments)] for arguments in each], seconds)
    return [(_read(printed, code, seconds), printed) for code, printed in ends]


def run_together(commands: Sequence[Sequence[str]], seconds: float) -> list[tuple[int | None, str]]:
    """Run the commands at once. Return each one's exit code, which is None if it hung, and its output."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        started = []
        for argv in commands:
            # A file, because a pipe would be held open by whatever a hung child had started.
            log = stack.enter_context(tempfile.TemporaryFile())
            child = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            stack.callback(_end, child)
            started.append((child, log))
        ends: list[tuple[int | None, str]] = []
        for child, log in started:
            with suppress(subprocess.TimeoutExpired):
                child.wait(max(0, deadline - time.monotonic()))
            log.seek(0)
            ends.append((child.returncode, log.read().decode(errors="replace")))
        return ends


def _end(child: subprocess.Popen[bytes]) -> None:
    child.kill()
    with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot even be killed
        child.wait(5)


def _read(printed: str, code: int | None, seconds: float) -> dict[str, Any]:
    told: dict[str, Any] = {}
    last = ""
    for line in filter(str.strip, printed.splitlines()):
        if line.startswith(_MARK):
            with suppress(ValueError):  # cut short by the crash
                told.update(json.loads(line[len(_MARK) :]))
        else:
            last = line.strip()
    if code is None:
        told["ended"] = f"it hung for {seconds:g} seconds"
    elif code == -signal.SIGKILL:
        told["ended"] = "it was killed, most likely for using too much memory"
    elif code:
        told["ended"] = (
            f"it crashed with signal {-code}" + (f" after: {last}" if last else "")
            if code < 0
            else last or "it gave up"
        )
    return told


def serve(job: Callable[..., None], arguments: str) -> int:
    """Do a job in the child process, and exit."""

    def tell(key: str, value: object) -> None:
        print(f"\n{_MARK}{json.dumps({key: value})}", flush=True)

    problem = failure(partial(job, tell, **json.loads(arguments)))
    if problem:
        tell("ended", problem)
    os._exit(0)  # a package's threads must not keep the child alive


def failure(action: Callable[..., object], *arguments: object) -> str | None:
    try:
        action(*arguments)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
    return None


def root_cause(error: BaseException) -> str:
    """Return the line of an error that names its cause. In what a compiler raises, that is seldom the first."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    causes = [line for line in lines if "error:" in line.lower() and not line.startswith("collect2")]
    said = [line for line in lines if "cannot find -l" in line] or causes
    return (said[-1] if said else f"{type(error).__name__}: {lines[0]}")[:300]
