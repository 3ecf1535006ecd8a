"""Starting commands as child processes of this one, which is all that a plain environment needs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.runtime.container import ContainerSpec
from torchkiln.system import process


@dataclass(frozen=True)
class ArgvLauncher:
    """A launcher that puts some words before the command, and adds some variables to the caller's."""

    prefix: tuple[str | Path, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)

    def capture(self, command: Sequence[str]) -> process.ProcessResult:
        return process.capture([*self.prefix, *command], env=os.environ | self.variables)

    def run_attached(self, command: Sequence[str]) -> int:
        return process.run_attached([*self.prefix, *command], env=os.environ | self.variables)

    def command_line(self, command: Sequence[str]) -> list[str]:
        assignments = [f"{name}={value}" for name, value in self.variables.items()]
        return [*(["env", *assignments] if assignments else []), *map(str, self.prefix), *command]


@contextmanager
def launcher(project: Project, spec: ContainerSpec, offline: bool) -> Iterator[ArgvLauncher]:
    yield ArgvLauncher((spec.image.path.resolve() / "bin/torchkiln-exec", *spec.command_prefix), spec.variables)
