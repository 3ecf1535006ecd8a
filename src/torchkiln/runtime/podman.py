"""Running commands in an OCI archive with podman, by the same script that a job uses."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from torchkiln.project.model import Project
from torchkiln.runtime import bash
from torchkiln.runtime.container import ContainerSpec
from torchkiln.runtime.host import ArgvLauncher


@contextmanager
def launcher(project: Project, spec: ContainerSpec, offline: bool) -> Iterator[ArgvLauncher]:
    script = bash.start_script(spec, bash.node_runtime(project, spec, on_cluster=False))
    # Outside a job, downloaded models do not put the program offline.
    yield ArgvLauncher(("bash", "-c", script, "bash"), {"HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0")})
