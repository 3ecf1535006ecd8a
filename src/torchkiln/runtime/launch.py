"""Starting a RunSpec on this host, as a child process or in place of this one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from torchkiln.project.model import Project
from torchkiln.runtime.library import assign, assignments, env_variable, quote
from torchkiln.runtime.run_spec import RunSpec
from torchkiln.system import process
from torchkiln.system.assets import START_LIBRARY, START_PARTS
from torchkiln.system.errors import InputError

_SET_BY_BASH = ("_", "SHLVL", "PWD", "OLDPWD")


class Launcher(Protocol):
    """Runs commands in one container."""

    def capture(self, command: Sequence[str]) -> process.ProcessResult: ...

    def run_attached(self, command: Sequence[str]) -> int: ...

    def command_line(self, command: Sequence[str]) -> list[str]:
        """Return what a user would type to do the same."""


@dataclass(frozen=True)
class DryRun:
    """What the library would start."""

    argv: list[str]
    environ: dict[str, str]

    @property
    def changed(self) -> dict[str, str]:
        """Return the variables that the library has set."""
        ours = {name: value for name, value in self.environ.items() if name not in _SET_BY_BASH}
        return {name: value for name, value in ours.items() if os.environ.get(name) != value}


@dataclass(frozen=True)
class LibraryLauncher:
    """A launcher that calls start.sh where it is installed."""

    spec: RunSpec
    variables: dict[str, str]

    def prefix(self, *, dry_run: bool = False) -> list[str]:
        """Return the words that go before a command. -p keeps out the BASH_ENV that a module system sets."""
        parts = [f"source {quote(str(path))}" for path in START_PARTS]
        script = "\n".join([*assignments(self.spec), assign(dry_run=dry_run), *parts, 'source "$0"', 'kiln_run "$@"'])
        return ["/bin/bash", "--norc", "-pc", script, str(START_LIBRARY)]

    def capture(self, command: Sequence[str]) -> process.ProcessResult:
        return process.capture([*self.prefix(), *command], env=os.environ | self.variables)

    def run_attached(self, command: Sequence[str]) -> int:
        return process.run_attached([*self.prefix(), *command], env=os.environ | self.variables)

    def dry_run(self) -> DryRun:
        done = process.capture_words(self.prefix(dry_run=True), env=os.environ | self.variables)
        if done.code:
            raise InputError(*done.stderr.removeprefix("error: ").strip().split("\nhint: "))
        environ, _, argv = done.stdout.partition("\0\0")
        return DryRun(argv.split("\0")[:-1], dict(entry.partition("=")[::2] for entry in environ.split("\0")))

    def command_line(self, command: Sequence[str]) -> list[str]:
        plan = self.dry_run()
        unset = [f"--unset={name}" for name in os.environ if name not in (*plan.environ, *_SET_BY_BASH)]
        changes = [*unset, *(f"{name}={value}" for name, value in sorted(plan.changed.items()))]
        return [*(["env", *changes] if changes else []), *plan.argv, *command]


def can_replace_this_process(spec: RunSpec) -> bool:
    """Return whether a run needs nothing of Python's while it lasts, or after it."""
    return spec.runtime.name != "docker" and "--unsquash" not in spec.runtime.options


@contextmanager
def launcher(project: Project, spec: RunSpec) -> Iterator[Launcher]:
    if spec.runtime.name == "docker":
        from torchkiln.runtime.docker import DockerLauncher  # slow to import

        plan = LibraryLauncher(spec, env_variable(spec)).dry_run()
        yield DockerLauncher(project.reporter, spec, plan.argv, plan.environ, set(plan.changed))
    elif "--unsquash" in spec.runtime.options:
        project.reporter.note("this host cannot mount images, so each run unpacks it first, which is slow")
        with project.cache.scratch() as work:  # the unpacked image would fill a small /tmp
            places = dict.fromkeys({"APPTAINER_TMPDIR", "SINGULARITY_TMPDIR"} - os.environ.keys(), str(work))
            yield LibraryLauncher(spec, places | env_variable(spec))
    else:
        yield LibraryLauncher(spec, env_variable(spec))
