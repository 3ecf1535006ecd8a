"""One stage while it is being translated: what Docker would know, and the definition's sections so far."""

import re
from dataclasses import dataclass, field
from typing import Any

from torchkiln.dockerfile.build_args import may_be_secret
from torchkiln.dockerfile.quoting import comment, quote
from torchkiln.dockerfile.syntax import Instruction
from torchkiln.dockerfile.words import DeferredExpansion, ExpansionError, Value, expand, literal

# The shell or the runtime sets these, where Docker leaves them unset.
_NOT_FROM_A_BASE = {"HOME", "PWD", "OLDPWD", "UID", "EUID", "GID", "PPID", "IFS", "OPTIND", "PS1", "TERM"}


class _SecretUsed(Exception):
    """An instruction expands the secret ARG of this name."""


@dataclass
class Stage:
    image: str
    """This is the registry image at the bottom, or scratch."""
    config: dict[str, Any] | None
    """This is that image's configuration, or None if it could not be looked up."""
    escape: str
    name: str = ""
    lineage: tuple[int, ...] = ()
    """These are the numbers of the Dockerfile's stages whose steps it has."""
    parent: str = ""
    """It starts from the files of this stage, which is built once for several others."""

    args: dict[str, Value] = field(default_factory=dict)
    valueless: set[str] = field(default_factory=set)
    """These are ARGs that are declared and not given."""
    secrets: set[str] = field(default_factory=set)
    """These ARGs may be secret, so the definition reads their values when it is built."""
    frozen: int = 0
    env: dict[str, Value] = field(default_factory=dict)
    workdir: Value | None = None
    workdir_set_by: Instruction | None = None
    user: Instruction | None = None
    """This is the USER instruction that is in force, unless it names root."""
    home_used_by: Instruction | None = None
    shell: tuple[str, ...] = ("/bin/sh", "-c")
    entrypoint: list[str] | None = None
    """This and `cmd` are None for as long as they are the base image's."""
    cmd: list[str] | None = None
    cmd_is_own: bool = False
    triggers: list[Instruction] = field(default_factory=list)
    has_shell: bool = True
    """scratch has no shell until its first RUN, so until then its files are put in place from the host."""

    imports: list[tuple[str, str, str]] = field(default_factory=list)
    """These give the stage, path and parking place of each thing that is taken from another stage."""
    sources: list[str] = field(default_factory=list)
    parked: list[str] = field(default_factory=list)
    """These are the sources as shell patterns."""
    setup: list[str] = field(default_factory=list)
    post: list[str] = field(default_factory=list)
    settings: list[str] = field(default_factory=list)
    """These lines of `post` change only its shell, so a stage that starts from this one's files repeats them."""
    environment: list[str] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def base_env(self) -> dict[str, str]:
        return dict(entry.partition("=")[::2] for entry in (self.config or {}).get("Env") or ())

    def lookup(self, name: str) -> Value | None:
        if name in self.env:
            value = self.env[name]
            return Value((DeferredExpansion(name, value.text),)) if value.late else value
        if name in self.base_env:
            text = self.base_env[name]
            return literal(text) if name in _NOT_FROM_A_BASE else Value((DeferredExpansion(name, text),))
        if name in self.secrets:
            raise _SecretUsed(name)
        if name in self.args:
            return self.args[name]
        unknown = self.config is None and name not in _NOT_FROM_A_BASE and re.match(r"[A-Za-z_]", name)
        if not unknown:
            return None
        return Value(
            (DeferredExpansion(name, "", unset=True) if name in self.valueless else DeferredExpansion(name, None),)
        )

    def freeze(self, value: Value, lines: list[str]) -> Value:
        """Return the value as it is now, whatever becomes of its variables. The line that keeps it goes in `lines`."""
        if value.text is not None and not any(part.unset for part in value.late):
            return literal(value.text)
        self.frozen += 1
        lines.append(f"kiln_value{self.frozen}={value.shell()}")
        return Value((DeferredExpansion(f"kiln_value{self.frozen}", value.text),))

    def value(self, instruction: Instruction, word: str, *, quotes: bool = True) -> Value:
        try:
            return expand(word, self.lookup, self.escape, quotes=quotes)
        except _SecretUsed as secret:
            problem = f"--build-arg {secret} may be secret, and {instruction.keyword} would write it down"
            hint = "use it only in RUN steps, which get it as a variable; if it is public, make it the ARG's default"
            raise instruction.refuse(problem, hint) from None
        except ExpansionError as error:
            raise instruction.refuse(str(error), "correct it, or give the value with ARG or ENV") from error

    def text(self, instruction: Instruction, word: str) -> str:
        """Return a word whose value is needed now, not at build time."""
        value = self.value(instruction, word)
        if value.text is None:
            problem = f"${value.late[0].name} may come from {self.image}, which could not be looked up"
            raise instruction.refuse(problem, "convert where its registry answers, or write the value out")
        return value.text

    def keep_comments(self, instruction: Instruction) -> None:
        self.post += [comment(line.removeprefix("#")) if line else "\n" for line in instruction.comments]

    def set(self, instruction: Instruction, *lines: str) -> None:
        """Add lines that change the shell for the steps that follow."""
        if lines:
            self.post.append("\n".join([f"{lines[0]} {comment(str(instruction.origin))}", *lines[1:]]))
            self.settings += lines

    def export_arg(self, name: str, text: str) -> str:
        """Take a --build-arg, and return the line that exports it. A secret is read from where %setup has put it."""
        if not may_be_secret(name, text):
            return f"export {name}={quote(text)}"
        self.secrets.add(name)
        return f'export {name}="$(PATH=$kiln_path cat "$kiln"/arguments/{name})"'

    def enter_workdir(self, instruction: Instruction) -> None:
        if self.workdir:
            self.post.append(f"workdir {quote(str(instruction.origin))} {self.workdir.shell()}")

    def start_from_files(self, instruction: Instruction) -> None:
        """Make this copy of a stage start from that stage's files, instead of repeating its steps."""
        self.parent, self.lineage, self.post = self.name, (), list(self.settings)
        self.imports, self.parked, self.setup = [], [], []
        self.enter_workdir(instruction)

    def warn(self, instruction: Instruction, message: str) -> None:
        self.warnings.append(f"{message} ({instruction.origin})")
