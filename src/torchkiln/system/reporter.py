"""How the steps tell the user what is going on. These classes are silent; the CLI supplies loud ones."""

from collections.abc import Iterator
from contextlib import contextmanager


class Bar:
    """The progress of one stage. Its methods may be called from any thread."""

    def extend(self, amount: float) -> None:
        """Add work that has come to light since the stage began."""

    def advance(self, amount: float = 1) -> None:
        """Count some of the work as done."""


class Reporter:
    def note(self, message: str) -> None:
        """Say something that the user may want to know."""

    def warn(self, message: str) -> None:
        """Say something that the user may have to act on."""

    @contextmanager
    def stage(self, label: str, total: float = 0, *, in_bytes: bool = False) -> Iterator[Bar]:
        """Show a piece of work that takes a while. One without a total just shows that it is alive."""
        yield Bar()


class RecordingReporter(Reporter):
    """Passes notes and warnings on to another reporter, and keeps them as lines that can be printed again."""

    def __init__(self, other: Reporter) -> None:
        self._other = other
        self.lines: list[str] = []

    def note(self, message: str) -> None:
        self._other.note(message)
        self.lines.append(message)

    def warn(self, message: str) -> None:
        self._other.warn(message)
        self.lines.append(f"warning: {message}")
