"""What all runtimes have in common, and the choice among them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Protocol

from torchkiln.project.model import Project
from torchkiln.runtime.apptainer import refuse_another_cpu
from torchkiln.runtime.container import ContainerSpec
from torchkiln.system.process import ProcessResult


class Launcher(Protocol):
    """Runs commands in one container."""

    def capture(self, command: Sequence[str]) -> ProcessResult: ...

    def run_attached(self, command: Sequence[str]) -> int: ...

    def command_line(self, command: Sequence[str]) -> list[str]:
        """Return what a user would type to do the same."""


Runtime = Callable[[Project, ContainerSpec, bool], AbstractContextManager[Launcher]]


def launcher(project: Project, spec: ContainerSpec, *, offline: bool = False) -> AbstractContextManager[Launcher]:
    """Each runtime is a module here with a function like this one. Only the one in use is loaded."""
    refuse_another_cpu(project, spec.image)
    start: Runtime = import_module(f"torchkiln.runtime.{spec.image.runtime}").launcher
    return start(project, spec, offline)
