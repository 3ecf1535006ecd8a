"""The commands `run`, `shell` and `kernel`, which start the user's own programs in an image."""

import shlex
import sys
from contextlib import nullcontext

from torchkiln import process
from torchkiln.cli.command import command, passthrough_args
from torchkiln.cli.terminal import show, show_result
from torchkiln.errors import UsageError
from torchkiln.project import Project
from torchkiln.request import (
    AllocationRequest,
)


@command()
def run(project: Project, image: str = "", monitor: bool = False, dry_run: bool = False) -> int:
    """Run a command in an image, with its GPU flag: run --image X -- CMD..."""
    from torchkiln.cluster.monitor import monitoring
    from torchkiln.runtime.launch import launcher
    from torchkiln.workflows.images import find_container

    argv = passthrough_args()
    if image and not argv:
        raise UsageError("there is no command to run", "put it after two dashes: run --image cpu -- python train.py")
    with launcher(project, find_container(project, image)) as found:
        if dry_run:
            show(shlex.join(found.command_line(argv)))
            return 0
        with monitoring(project) if monitor else nullcontext():
            return found.run_attached(argv)


@command()
def shell(project: Project, image: str = "", *, request: AllocationRequest, dry_run: bool = False) -> int:
    """Ask Slurm for a GPU and open a shell in the image there. Words after -- are run instead."""
    from torchkiln.workflows.jobs import plan_shell

    argv = plan_shell(project, image, request, passthrough_args(), terminal=sys.stdin.isatty(), dry_run=dry_run)
    if dry_run:
        print(shlex.join(argv))
        return 0
    return process.run_attached(argv)


@command(name="The kernel's name. The default is the folder's and the image's.")
def kernel(
    project: Project, image: str = "", name: str = "", site: str = "", json: bool = False, dry_run: bool = False
) -> None:
    """Register an image as a Jupyter kernel, for JupyterHub or a portal."""
    from torchkiln.cluster.kernel import kernel_folder, register_kernel
    from torchkiln.workflows.images import find_container

    # Unlike a queued job, a kernel names the image's short name, and so follows it when it is built again.
    container = find_container(project, image, site)
    folder = kernel_folder(project, container.image, name)
    if not dry_run:
        register_kernel(project, container, folder)
    said = f"{'would register' if dry_run else 'registered'} the kernel {folder.name} in {folder}"
    show_result(json, {"name": folder.name, "path": str(folder)}, said)
