"""Notices and progress on stderr, results on stdout."""

import json
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING

from rich import filesize

from torchkiln.net.urls import redact
from torchkiln.system import waiting
from torchkiln.system.errors import KilnError
from torchkiln.system.reporter import Bar, Reporter

# rich is slow to import, and neither `--help` nor `run` needs it.
if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

COMMAND_NAMES: set[str] = set()
"""Each command adds its name. In a message, `torchkiln NAME` is then shown as the user would type it."""

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A quicker stage leaves no line behind, unless it had a bar to fill.
_WORTH_A_LINE = 2.0


@cache
def program_name() -> str:
    """Return how the user called us, for the commands that we suggest."""
    # ./run sets this, and it is taken out so that the user's own programs do not inherit it.
    if called := os.environ.pop("TORCHKILN_PROGRAM", ""):
        return called
    script = Path(sys.argv[0])
    return "invoke" if (script.parent.name if script.suffix else script.name) in ("invoke", "inv") else "torchkiln"


def _console(*, stderr: bool = False) -> "Console":
    """Return a console that never takes users' text for markup, and gives a log whole lines."""
    from rich.console import Console

    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 240
    return console


def _shown(text: str) -> str:
    return _CONTROL.sub(
        "?", re.sub(rf"\btorchkiln(?= (?:{'|'.join(COMMAND_NAMES)})\b)", lambda _: program_name(), redact(text))
    )


class Terminal(Reporter):
    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._stages, self._guard = 0, threading.Lock()
        self._said: set[str] = set()
        program_name()  # before any child process starts

    @cached_property
    def _console(self) -> "Console":
        return _console(stderr=True)

    def note(self, message: str) -> None:
        # Several flavors of one spec would each say the same.
        if message not in self._said:
            self._said.add(message)
            self._say("", "", message)

    def warn(self, message: str) -> None:
        self._say("warning: ", "bold yellow", message)

    def fail(self, error: KilnError) -> None:
        self._say("error: ", "bold red", error.message.replace("\n", "\n  "))
        if error.detail:
            self._say("", "", indent(error.detail, "  | "))
        if error.hint:
            self._say("hint: ", "bold cyan", error.hint)

    def _say(self, label: str, style: str, message: str) -> None:
        from rich.text import Text

        self._console.print(Text.assemble((label, style), _shown(message)))

    @contextmanager
    def stage(self, label: str, total: float = 0, *, in_bytes: bool = False) -> Iterator[Bar]:
        start = time.monotonic()

        def announce() -> None:
            if not self._console.is_terminal:  # where there is no bar to show it
                self._say("", "", f"{label} ...")

        if total:
            announce()
        with self._display() as progress, nullcontext() if total else waiting.if_slow(announce):
            bar = _RichBar(progress, _shown(label), total, in_bytes)
            try:
                yield bar
            finally:
                progress.remove_task(bar.task)
        seconds = time.monotonic() - start
        if bar.total or seconds > _WORTH_A_LINE:
            amount = f"{filesize.decimal(int(bar.total))} in " if in_bytes and bar.total else ""
            self._say("", "", f"{label}: {amount}{seconds:.1f} s")

    @contextmanager
    def _display(self) -> Iterator["Progress"]:
        """Yield the one progress display, which serves all stages, be they nested or on other threads."""
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

        with self._guard:
            if not self._progress:
                columns = (
                    *(TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()),
                    *(TextColumn("{task.fields[amount]}"), TimeElapsedColumn()),
                )
                quiet = not self._console.is_terminal
                self._progress = Progress(*columns, console=self._console, transient=True, disable=quiet)
                self._progress.start()
            progress = self._progress
            self._stages += 1
        try:
            yield progress
        finally:
            with self._guard:
                self._stages -= 1
                if not self._stages:
                    progress.stop()
                    self._progress = None


class _RichBar(Bar):
    def __init__(self, progress: "Progress", label: str, total: float, in_bytes: bool) -> None:
        self.total = total
        self.task = progress.add_task(label, total=total or None, amount="")
        self._progress, self._in_bytes, self._done = progress, in_bytes, 0.0
        self._guard = threading.Lock()

    def extend(self, amount: float) -> None:
        with self._guard:
            self.total += amount
            self._progress.update(self.task, total=self.total or None)

    def advance(self, amount: float = 1) -> None:
        with self._guard:
            self._done += amount
            sizes = f"{filesize.decimal(int(self._done))} of {filesize.decimal(int(self.total))}"
            self._progress.update(self.task, completed=self._done, amount=sizes if self._in_bytes else "")


def show(text: str) -> None:
    print(_shown(text), flush=True)


def show_result(as_json: bool, value: object, text: str) -> None:
    """Print a command's result in the form that the user asked for."""
    if as_json:
        show_json(value)
    else:
        show(text)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2), flush=True)


def show_fields(fields: Iterable[tuple[str, str]]) -> None:
    for name, value in fields:
        show(f"  {name:<9} {value}".replace("\n", "\n" + " " * 12))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(Text(_shown(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(_shown(cell)) for cell in row))
    _console().print(table, soft_wrap=False)
