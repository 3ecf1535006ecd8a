"""The file that `submit --each` reads. Each line runs in a shell of its own, so each must be a whole command."""

import re
import shlex
import unicodedata
from pathlib import Path

from torchkiln.system import process
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, read_text

_MOST_COMMANDS = 10_000
# These only change the shell that runs them, which ends with the line.
_SETS_STATE = re.compile(
    r"(cd|pushd|popd|export|unset|set|alias|umask|ulimit|module|ml|(conda|mamba|source|\.) \S*activate)( .*)?"
)
_PLAIN = re.compile(r"(python[\d.]*|torchrun|[\w.-]*/[\w./-]+) [\w =.,/:+@%-]*")
_ASSIGNMENT = re.compile(r"\w+=.*", re.DOTALL)


def read_commands(path: Path, label: str) -> list[str]:
    numbered = enumerate(map(str.strip, read_text(path, label, verbatim=True).split("\n")), 1)
    commands = {number: line for number, line in numbered if line and not line.startswith("#")}
    if not 0 < len(commands) <= _MOST_COMMANDS:
        raise InputError(f"{label} has {len(commands)} commands", f"give from 1 to {_MOST_COMMANDS}, one on each line")
    # A sweep's lines differ only in their numbers, so the shell is asked about few of them.
    shapes = {re.sub(r"\d+", "0", line): number for number, line in reversed(commands.items())}
    for number in sorted(shapes.values()):
        if problem := _problem(commands[number]):
            hint = (
                "write each command whole on one line, as in: cd sub && python train.py; or put the steps in a script"
            )
            raise InputError(f"this line {problem} ({Origin(label, number)})", hint)
    _refuse_invisible_characters(commands, label)
    return list(commands.values())


def _refuse_invisible_characters(commands: dict[int, str], label: str) -> None:
    """Refuse those that come with pasted text. Inside quotes they stay, since a prompt may really have one."""
    for number, line in commands.items():
        bare = re.sub(r"""\\.|'[^']*'|"(\\.|[^"\\])*"|(^|[ \t])#.*""", "", line)
        if odd := next((character for character in bare if character != "\t" and not character.isprintable()), ""):
            name = unicodedata.name(odd, "").lower() or f"U+{ord(odd):04X}"
            message = (
                f"the shell would take an invisible character ({name}) as part of a word ({Origin(label, number)})"
            )
            raise InputError(
                message, "retype the lines that were pasted; if the character is meant, put its word in quotes"
            )


def _problem(line: str) -> str:
    # The closing brace is lost in a line that leaves anything open, and a comment cannot hide it.
    # The shell's syntax is all ASCII, and in some locales an argument can hold nothing else.
    group = f"{{ {line}\n}}".encode("ascii", "backslashreplace").decode()
    if not _PLAIN.fullmatch(line) and process.capture(["bash", "-n", "-c", group]).code:
        return "is not a whole command"
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = list(lexer)
    except ValueError:  # bash has taken it, and knows more kinds of quoting
        return ""
    if words[-1:] == ["&"]:
        return "ends in &, so its shell would end before its command"
    steps = re.split(r"\0(?:;|&&)(?:\0|$)", "\0".join(words))
    programs = [" ".join(word for word in step.split("\0") if not _ASSIGNMENT.fullmatch(word)) for step in steps]
    if all(not program or _SETS_STATE.fullmatch(program) for program in programs):
        return "only sets up its own shell, which the other lines do not share"
    return ""
