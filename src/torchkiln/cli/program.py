"""Invoke's program, with torchkiln's help, usage errors and completion."""

import re
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

from invoke import Config, Exit, ParseError, ParserContext, Program
from invoke.main import program as invoke_itself

from torchkiln import __version__
from torchkiln.cli import collection
from torchkiln.cli.command import Command
from torchkiln.cli.help import command_help, overview
from torchkiln.cli.streams import command_streams
from torchkiln.cli.terminal import Terminal, program_name
from torchkiln.system.errors import UsageError
from torchkiln.system.reporter import Reporter


class _Isolated(Config):
    """Keeps a user's invoke.yaml and INVOKE_ variables, which are meant for their own tasks, out."""

    prefix = "torchkiln_invoke"

    @staticmethod
    def global_defaults() -> dict[str, Any]:
        return Config.global_defaults() | {"owns_process": True}


class KilnProgram(Program):
    def parse_tasks(self) -> None:
        # Invoke would take the value of --sbatch=--requeue for our own option of that name.
        words = [re.sub("^--sbatch=-", "--sbatch= -", word) for word in self.core.unparsed]
        self.core.unparsed = list(self._with_lists_as_flags(words))
        try:
            super().parse_tasks()
            for context in filter(_option_as_argument, self.tasks):
                raise ParseError(f"No idea what {_option_as_argument(context)!r} is!", context)
        except ParseError as error:
            raise self._usage_error(error) from error

    def parse_cleanup(self) -> None:
        if self.args.complete.value:
            from torchkiln.cli.completion import values_after  # slow to import

            if (values := values_after(self.core.remainder.split()[1:])) is not None:
                _show("\n".join(values))
                raise Exit
        try:
            super().parse_cleanup()
        except ParseError as error:
            raise self._usage_error(error) from error

    def print_help(self) -> None:
        _show(overview(program_name()))

    def print_task_help(self, name: str) -> None:
        if isinstance(task := self.collection[name], Command):
            _show(command_help(program_name(), task, self.parser.contexts[name].args.values()))
        else:
            super().print_task_help(name)

    def _with_lists_as_flags(self, words: Sequence[str]) -> Iterator[str]:
        """Put its flag before each bare word of a list. Invoke would take the B of `add A B` for another command."""
        task = self.collection.tasks.get(words[0]) if words else None
        if not (isinstance(task, Command) and task.listed):
            yield from words
            return
        with_value = {f"--{each.name}".replace("_", "-") for each in task.get_arguments() if each.takes_value}
        yield words[0]
        for before, word in pairwise(words):
            yield from [word] if word.startswith("-") or before in with_value else [f"--{task.listed}", word]

    def _usage_error(self, error: ParseError) -> Exit:
        message, context = str(error), error.context
        command = context.name if context and context.name else ""
        hint = f"see `{program_name()} {command + ' ' if command else ''}--help`"
        if unknown := re.fullmatch(r"(?s)No idea what '(.*)' is!", message):
            message, hint = self._unknown(_option_as_argument(context) or unknown[1], command, hint)
        elif missing := re.search(r"positional arguments: (.*)", message):
            message = f"{command} needs {' and '.join(re.findall(r'[A-Z]+', missing[1].upper()))}"
        elif flag := re.search(r"Flag <Argument: (\w+)", message.replace("-", "_")):
            message = f"--{flag[1].replace('_', '-')} needs a value"
        Terminal().fail(UsageError(message, hint))
        return Exit(code=UsageError.exit_code)

    def _unknown(self, word: str, command: str, otherwise: str) -> tuple[str, str]:
        """Return the message and the hint for a word that is neither a command nor an option."""
        if word.startswith("-"):
            # Invoke takes -flavor for several short options, and --flavour=cpu as a whole.
            typed = next((each for each in self.core.unparsed if each.startswith(word)), word).partition("=")[0]
            flags = (self.parser.contexts[command] if command else self.initial_context).flag_names()
            nearest = get_close_matches(f"--{typed.lstrip('-').lower().replace('_', '-')}", flags, 1, 0.7)
            message = f"{command or program_name()} has no option {typed}"
            return message, f"did you mean {nearest[0]}?" if nearest else otherwise
        if not command:
            nearest = get_close_matches(word.lower(), self.collection.task_names, 1)
            return f"there is no command {word!r}", f"did you mean {nearest[0]}?" if nearest else otherwise
        flags = self.parser.contexts[command].flag_names()
        if command in ("run", "shell", "submit"):
            otherwise = f"a program to run goes after two dashes: {program_name()} {command} ... -- {word} ..."
        elif flag := next((each for each in ("--flavor", "--image", "--model") if each in flags), ""):
            otherwise = f"did you mean {flag} {word}?"
        return f"{command} does not expect {word!r}", otherwise


def _option_as_argument(context: ParserContext | None) -> str:
    """Return an unknown option that Invoke has taken for a positional argument, or nothing."""
    values = [str(argument.value) for argument in context.positional_args] if context else []
    return next((value for value in values if value.startswith("--")), "")


def run_program() -> None:
    name = "torchkiln"
    KilnProgram(__version__, collection, name, name, config_class=_Isolated, binary_names=[name]).run()


def adopt_invoke() -> None:
    """Make a running `invoke` behave as `torchkiln` does. It loads tasks.py before it reads the command's words."""
    invoke_itself.__class__ = KilnProgram


def _show(text: str) -> None:
    with command_streams(Reporter()):
        print(text)
