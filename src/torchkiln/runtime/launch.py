"""The table of runtimes."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from torchkiln.process import ProcessResult
from torchkiln.project import Project
from torchkiln.runtime import apptainer, docker, host, podman
from torchkiln.runtime.container import ContainerSpec


class Launcher(Protocol):
    """Runs commands in one container."""

    def capture(self, command: Sequence[str]) -> ProcessResult: ...

    def run_attached(self, command: Sequence[str]) -> int: ...

    def command_line(self, command: Sequence[str]) -> list[str]:
        """Return what a user would type to do the same."""


Runtime = Callable[[Project, ContainerSpec, bool], AbstractContextManager[Launcher]]

RUNTIMES: dict[str, Runtime] = {
    "apptainer": apptainer.launcher,
    "docker": docker.launcher,
    "host": host.launcher,
    "podman": podman.launcher,
}


def launcher(project: Project, spec: ContainerSpec, *, offline: bool = False) -> AbstractContextManager[Launcher]:
    apptainer.refuse_another_cpu(project, spec.image)
    return RUNTIMES[spec.image.runtime](project, spec, offline)
