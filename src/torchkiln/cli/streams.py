"""What a command's stdout and stderr are connected to while it runs."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

from torchkiln.system import waiting
from torchkiln.system.reporter import Reporter


class _Forgiving(io.FileIO):
    """A reader that has gone, as in `torchkiln build | head`, must not end the work half way."""

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            return len(data)


class _Notes(logging.Handler):
    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self._reporter = reporter

    def emit(self, record: logging.LogRecord) -> None:
        self._reporter.note(record.getMessage())


@contextmanager
def command_streams(reporter: Reporter) -> Iterator[None]:
    """Let no write fail for a closed pipe or an ASCII locale, and show what long waits are for."""
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream in (sys.__stdout__, sys.__stderr__) and stream is not None:
                stream.flush()
                buffer = io.BufferedWriter(_Forgiving(stream.fileno(), "w", closefd=False))
                text = io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)
                stack.callback(text.flush)
                stack.enter_context(redirect(text))
        waiting.log.addHandler(notes := _Notes(reporter))
        stack.callback(waiting.log.removeHandler, notes)
        yield
