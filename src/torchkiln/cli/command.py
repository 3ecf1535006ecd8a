"""What every command shares: its project, its help, and how failures end it."""

import errno
import gc
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import Flag, auto
from pathlib import Path
from typing import Any

from invoke import Argument, Context, Exit, Task

from torchkiln.cli.streams import command_streams
from torchkiln.cli.terminal import COMMAND_NAMES, Terminal
from torchkiln.project.model import Project
from torchkiln.project.root import find_root
from torchkiln.project.settings import load_settings, with_container_flags, with_data_flags
from torchkiln.runtime.quick_start import replace_this_process
from torchkiln.system import process
from torchkiln.system.errors import InputError, KilnError, ToolFailed

INTERRUPTED = 130
# At Python's default, collecting takes a fifth of a short command, most of which is imports.
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


@dataclass(frozen=True)
class Handover:
    """A program that a command ends in. It takes over torchkiln's process, unless other Invoke tasks may follow."""

    argv: list[str]
    variables: dict[str, str]


Body = Callable[..., int | Handover | None]

_COMMON_HELP = {
    "json": "Print the result as JSON.",
    "dry_run": "Say what would be done, and change nothing.",
    "image": "An image's path, or a build's name: F, F:FORMAT or F~1. The default is the setting, or the only one.",
    "bind": "Show a folder in the container: /data, /far/away:/far or /data:/data:ro; may be repeated.",
    "data": "Show a file from `pack` as a read-only folder: birds.sqfs:/data/birds; may be repeated.",
    "env": "NAME=VALUE for the program; may be repeated.",
    "site": "The cluster's profile: a shipped one, such as lumi or perlmutter, or generic, or your own.",
    "platform": "linux-x86_64 or linux-aarch64 (Arm). The default is the site's, or else this host's.",
    "gpu_type": "One of the site's GPU types, as in h200.",
    "monitor": "Sample the GPUs' use, and say at the end if they stayed idle.",
    "with_": "Add this pip package for this one command, with no rebuild; may be repeated.",
    "script_only": "Print the batch script instead of submitting it.",
    "wait": "Follow the log, and exit with the job's code.",
}


class Trait(Flag):
    """What a command does, as far as that changes its flags or its project."""

    PLAIN = 0
    STARTS_A_CONTAINER = auto()
    """It takes --bind and --env, which reach it as settings."""
    READS_DATA = auto()
    """It takes --data, and heeds the setting `data`."""
    MAY_START_A_PROJECT = auto()
    """A subfolder with a dependency file of its own is its project."""


_CONTAINER_FLAGS = ("bind", "env")


class Command(Task[Body]):
    """A task whose body takes a `Project` where Invoke passes a context, and may return an exit code.

    A parameter that is a request from request.py stands for one flag for each of the request's fields.
    """

    def __init__(self, body: Body, help: dict[str, str], positional: tuple[str, ...], traits: Trait) -> None:
        self._traits, self._parameters = traits, list(inspect.signature(body).parameters.values())[1:]
        flags = list(_flags(self._parameters))
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        for trait, names in (Trait.STARTS_A_CONTAINER, _CONTAINER_FLAGS), (Trait.READS_DATA, ("data",)):
            flags += [(inspect.Parameter(name, kind, default=()), "") for name in names if trait in traits]
        self._signature = inspect.Signature([flag for flag, _ in flags])
        texts = {flag.name: help.get(flag.name) or text or _COMMON_HELP[flag.name] for flag, text in flags}
        repeatable = [flag.name for flag, _ in flags if flag.default == ()]
        self.listed = next((name for name in positional if name in repeatable), "")
        """All the bare words that follow the command are values of this flag."""
        super().__init__(
            body,
            help=texts,
            positional=[name for name in positional if name != self.listed],
            iterable=repeatable,
            auto_shortflags=False,
        )
        COMMAND_NAMES.add(self.name)

    def argspec(self, body: Callable[..., Any]) -> inspect.Signature:
        return self._signature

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
        gc.enable()
        given = self._signature.bind(*args, **options).arguments
        if context.config.run.dry:
            given["dry_run"] = True
        terminal = Terminal()
        with command_streams(terminal):
            code = self._exit_code(terminal, given, owns_process=context.config.get("owns_process", False))
        self.times_called += 1
        if code:
            raise Exit(code=code)

    def _exit_code(self, terminal: Terminal, given: dict[str, Any], *, owns_process: bool) -> int | None:
        try:
            with _signals_interrupt():
                body: Body = self.body
                outcome = body(self._project(terminal, given), **_arguments(self._parameters, given))
                if not isinstance(outcome, Handover):
                    return outcome
                if owns_process:
                    replace_this_process(outcome.argv, outcome.variables)
                return process.run_attached(outcome.argv, env=os.environ | outcome.variables)
        except KeyboardInterrupt:
            terminal.note("interrupted")
            return INTERRUPTED
        except (KilnError, OSError) as caught:
            error = caught if isinstance(caught, KilnError) else _from_the_system(caught)
            terminal.fail(error)
            return error.exit_code

    def _project(self, terminal: Terminal, given: dict[str, Any]) -> Project:
        cwd, may_start = Path.cwd(), Trait.MAY_START_A_PROJECT in self._traits
        root = find_root(cwd, may_start_a_project=may_start)
        if may_start and root != cwd:
            terminal.note(f"project: {root}")
        flags = {name: given.get(name) or () for name in _CONTAINER_FLAGS}
        settings = with_container_flags(load_settings(root, os.environ), **flags)
        reads_data = Trait.READS_DATA in self._traits
        settings = with_data_flags(settings, given.get("data") or ()) if reads_data else replace(settings, data=())
        return Project(root, settings, terminal, subfolder=cwd.relative_to(root))


def command(*positional: str, traits: Trait = Trait.PLAIN, **help: str) -> Callable[[Body], Command]:
    """Make a command of a function. Its docstring is its help: a summary, then examples that are indented."""
    return lambda body: Command(body, help, positional, traits)


def passthrough_args() -> list[str]:
    """Return the words after `--`, exactly. Invoke's own remainder joins them and loses their quoting."""
    return sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []


def _flags(parameters: Iterable[inspect.Parameter]) -> Iterator[tuple[inspect.Parameter, str]]:
    """Yield each flag with the help that its request gives it."""
    for parameter in parameters:
        if not is_dataclass(parameter.annotation):
            yield parameter.replace(kind=parameter.POSITIONAL_OR_KEYWORD), ""
            continue
        helps = {field.name: field.metadata.get("help", "") for field in fields(parameter.annotation)}
        for flag, text in _flags(_fields(parameter.annotation)):
            yield flag, text or helps.get(flag.name, "")


def _arguments(parameters: Iterable[inspect.Parameter], given: dict[str, Any]) -> dict[str, Any]:
    """Gather the given flags into the requests that they belong to."""
    arguments = {}
    for parameter in parameters:
        request = parameter.annotation
        if isinstance(request, type) and is_dataclass(request):
            arguments[parameter.name] = request(**_arguments(_fields(request), given))
        elif parameter.name in given:
            arguments[parameter.name] = given[parameter.name]
    return arguments


def _fields(request: Any) -> Iterable[inspect.Parameter]:
    return inspect.signature(request).parameters.values()


@contextmanager
def _signals_interrupt() -> Iterator[None]:
    """Make Slurm's SIGTERM and a lost terminal clean up as Ctrl-C does."""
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
