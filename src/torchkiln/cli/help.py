"""The texts of --help."""

import inspect
import shutil
import textwrap
from collections.abc import Iterable, Iterator

from invoke import Argument

from torchkiln.cli import GROUPS
from torchkiln.cli.command import Command

_WIDEST = 110
# This says what each flag's value is. Any other flag takes what its name says, as --site takes a SITE.
_PLACEHOLDERS = {
    "N": "gpus cpus nodes threads processes ranks requeue start max tail",
    "SECONDS": "warn timeout",
    "PERCENT": "fail-slower margin",
    "SIZE": "mem memory",
    "FILE": "spec each report html",
    "PATH": "output python",
    "FOLDER": "context",
    "NAME": "job-name extra group upgrade-package",
    "FILE:FOLDER": "data",
    "MINUTES": "stop-if-idle",
    "NAME=VALUE": "env build-arg",
    "JOB_ID": "after after-any cancel",
    "MODULE:FUNCTION": "step",
    "SOURCE[:TARGET[:ro]]": "bind",
    "DATE": "as-of",
    "INDICES": "array",
    "OPTION": "sbatch",
    "PLUGIN": "mpi",
    "PATTERN": "include",
    "FEATURES": "constraint",
    "METHOD": "compress",
    "STAGE": "target",
    "IMAGE": "base",
    "IDS": "gpu-ids",
    "TYPE": "gpu-type",
    "ARCH": "gpu-arch",
}


def overview(program: str) -> str:
    lines = [f"Usage: {program} COMMAND [options]", "", "Locked, checked and timed PyTorch images, built without root."]
    for title, commands in GROUPS.items():
        lines += ["", f"{title}:", *_columns(((each.name, _summary(each)) for each in commands), 9)]
    return "\n".join(
        [
            *lines,
            *("", "Example:", f"  cd my-project && {program} build && {program} run -- python train.py", ""),
            f"`{program} COMMAND --help` has a command's options and examples, and `{program} --version` the version.",
            f"For Tab completion in bash or zsh: source <({program} --print-completion-script bash)",
        ]
    )


def command_help(program: str, command: Command, arguments: Iterable[Argument]) -> str:
    text = inspect.getdoc(command) or ""
    examples = [line.strip().replace("torchkiln", program, 1) for line in text.splitlines()[1:] if line.strip()]
    bare, rows = [], []
    for argument in arguments:
        name = str(argument.name).replace("_", "-")
        if argument.name in (*command.positional, command.listed):
            listed = "[JOB_ID]" if command.name == "logs" else f"{name.upper()}..."
            bare.append((listed if argument.name == command.listed else name.upper(), argument.help or ""))
        else:
            value = f" {_placeholder(name)}" if argument.takes_value else ""
            rows.append((f"--{name}{value}", argument.help or ""))
    usage = [program, command.name, *(name for name, _ in bare), "[options]"]
    usage += ["[-- COMMAND...]"] if any(" -- " in example for example in examples) else []
    lines = [f"Usage: {' '.join(usage)}", "", *textwrap.wrap(text.partition("\n")[0], _width())]
    lines += (
        ["", "Example:" if len(examples) == 1 else "Examples:", *(f"  {each}" for each in examples)] if examples else []
    )
    if bare or rows:
        lines += ["", "Options:", *_columns([*bare, *rows], max(len(name) for name, _ in [*bare, *rows]))]
    return "\n".join(lines)


def _placeholder(flag: str) -> str:
    return next((word for word, flags in _PLACEHOLDERS.items() if flag in flags.split()), flag.upper())


def _summary(command: Command) -> str:
    return (command.__doc__ or "").partition("\n")[0].partition(". ")[0].rstrip(".")


def _columns(rows: Iterable[tuple[str, str]], width: int) -> Iterator[str]:
    for name, text in rows:
        first = f"  {name:<{width}}  "
        yield textwrap.fill(
            text, _width(), initial_indent=first, subsequent_indent=" " * len(first), break_on_hyphens=False
        )


def _width() -> int:
    return max(60, min(_WIDEST, shutil.get_terminal_size((_WIDEST, 0)).columns))
