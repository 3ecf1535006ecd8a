"""What every command shares: its project, its help, and how failures end it."""

import errno
import gc
import inspect
import io
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from invoke import Argument, Context, Exit, Task

from torchkiln.errors import InputError, KilnError, ToolFailed, suggest

INTERRUPTED = 130
# At Python's default, collecting takes a fifth of a short command, most of which is imports.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000

Body = Callable[..., int | None]

_COMMON_HELP = {
    "json": "Print the result as JSON.",
    "dry_run": "Say what would be done, and change nothing.",
    "image": "A SIF's path, or a build's name: F, F:env or F:docker.",
    "site": "The cluster's profile: explorer, frontera, setonix, marbec, lumi, generic or your own.",
    "gpu_type": "One of the site's GPU types, as in h200.",
    "monitor": "Sample the GPUs' use, and say at the end if they stayed idle.",
}


class Command(Task[Body]):
    """A task whose body takes a `Project` where Invoke passes a context, and may return an exit code."""

    def __init__(self, body: Body, help: dict[str, str], positional: tuple[str, ...]) -> None:
        parameters = inspect.signature(body).parameters
        repeatable = [name for name, parameter in parameters.items() if parameter.default == ()]
        known = {name: text for name, text in (_COMMON_HELP | help).items() if name in parameters}
        super().__init__(body, help=known, positional=positional, iterable=repeatable, auto_shortflags=False)

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        # Invoke uses up the help as it reads it, and a task may be in two collections.
        help = dict(self.help)
        try:
            return super().get_arguments(ignore_unknown_help)
        finally:
            self.help = help

    def arg_opts(self, name: str, default: Any, taken_names: set[str]) -> dict[str, Any]:
        options = super().arg_opts(name, None if default == () else default, taken_names)  # type: ignore[arg-type]
        # Invoke would take "--help" for a positional value.
        own_words = sys.argv[: len(sys.argv) - len(passthrough_args())]
        return options | {"positional": False} if {"--help", "-h"} & set(own_words) else options

    def __call__(self, context: Context, /, *args: Any, **options: Any) -> None:  # type: ignore[override]
        gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
        from torchkiln.cli.terminal import Terminal
        from torchkiln.project import Project
        from torchkiln.settings import load_settings

        if context.config.run.dry and "dry_run" in inspect.signature(self.body).parameters:
            options["dry_run"] = True
        if isinstance(sys.stdout, io.TextIOWrapper):  # a batch job's locale is often ASCII
            sys.stdout.reconfigure(errors="backslashreplace")
        terminal = Terminal()
        try:
            with _signals_interrupt():
                root = Path.cwd()
                code = self.body(Project(root, load_settings(root, os.environ), terminal), *args, **options)
        except KeyboardInterrupt:
            raise Exit("interrupted", INTERRUPTED) from None
        except BrokenPipeError:  # as in `torchkiln inspect cpu | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            code = 0
        except (KilnError, OSError) as caught:
            error = caught if isinstance(caught, KilnError) else _from_the_system(caught)
            terminal.fail(error)
            code = error.exit_code
        self.times_called += 1
        if code:
            raise Exit(code=code)


def command(*positional: str, **help: str) -> Callable[[Body], Command]:
    return lambda body: Command(body, help, positional)


def program_name() -> str:
    """How the user called us, for the commands that we suggest."""
    if called := os.environ.get("TORCHKILN_PROGRAM"):
        return called
    script = Path(sys.argv[0])
    return "invoke" if (script.parent.name if script.suffix else script.name) in ("invoke", "inv") else "torchkiln"


def passthrough_args() -> list[str]:
    """The words after `--`, exactly. Invoke's own remainder joins them and loses their quoting."""
    return sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []


def as_flags(**values: str) -> list[str]:
    """The options that were given, to be passed on."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]


def one_of(flag: str, value: str, choices: tuple[str, ...]) -> str:
    if value.lower() not in choices:
        raise InputError(f"{flag} cannot be {value!r}", suggest(value, choices))
    return value.lower()


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Slurm's SIGTERM and a lost terminal clean up as Ctrl-C does."""
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    # One that is ignored, as under nohup, stays ignored.
    taken = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)


def _from_the_system(error: OSError) -> KilnError:
    message = f"{error.filename}: {error.strerror}" if error.filename else str(error.strerror or error)
    hint = "TORCHKILN_CACHE moves the cache and working space, and TORCHKILN_OUT_DIR the images"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return ToolFailed(message, f"free some space, or use another disk: {hint}")
    return InputError(message, f"check the path and its permissions; {hint}")
