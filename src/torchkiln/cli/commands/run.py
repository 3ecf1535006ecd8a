"""The commands `run`, `shell`, `kernel` and `wrap`, which start the user's own programs in an image."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from torchkiln.cli.command import Handover, Trait, command, passthrough_args
from torchkiln.cli.terminal import show, show_result
from torchkiln.project.model import Project
from torchkiln.project.request import AllocationRequest, DataRequest
from torchkiln.system.errors import UsageError


@command(
    traits=Trait.STARTS_A_CONTAINER | Trait.READS_DATA,
    record="Record the run, as `submit` does. --reads and --writes imply this.",
)
def run(
    project: Project,
    image: str = "",
    *,
    with_: Sequence[str] = (),
    record: bool = False,
    declared: DataRequest,
    monitor: bool = False,
    dry_run: bool = False,
) -> int | Handover:
    """Run a command in an image, with its GPU flag.

    torchkiln run -- python train.py
    torchkiln run --image cu121 --bind /data --env SEED=1 -- pytest
    torchkiln run --reads data --writes checkpoints -- python train.py
    """
    from torchkiln.cluster.monitor import monitoring
    from torchkiln.runtime.launch import LibraryLauncher, can_replace_this_process, launcher
    from torchkiln.workflows.run import cache_start, plan_run

    argv = passthrough_args()
    if not argv:
        raise UsageError("there is no command to run", "put it after two dashes: run --image cpu -- python train.py")
    plan, settings = plan_run(project, image, with_), project.settings
    if (record or declared.reads or declared.writes or settings.reads or settings.writes) and not dry_run:
        from torchkiln.runs.recording import run_recorded

        with monitoring(project) if monitor else nullcontext():
            return run_recorded(project, plan.spec.changed(command=tuple(argv)), plan.image, declared)
    with launcher(project, plan.spec) as found:
        if dry_run:
            show(shlex.join(found.command_line(argv)))
            return 0
        if isinstance(found, LibraryLauncher) and can_replace_this_process(plan.spec) and not monitor:
            cache_start(project, plan, found, sys.argv[1:])
            return Handover([*found.prefix(), *argv], found.variables)
        with monitoring(project) if monitor else nullcontext():
            return found.run_attached(argv)


@command(traits=Trait.STARTS_A_CONTAINER | Trait.READS_DATA)
def shell(
    project: Project, image: str = "", *, with_: Sequence[str] = (), request: AllocationRequest, dry_run: bool = False
) -> int | Handover:
    """Ask Slurm for a GPU and open a shell in the image there. Words after -- are run instead.

    torchkiln shell --image cu121 --gpus 1 --time 1h
    torchkiln shell -- nvidia-smi
    """
    from torchkiln.workflows.jobs import plan_shell

    argv, env = plan_shell(
        project, image, request, passthrough_args(), with_, terminal=sys.stdin.isatty(), dry_run=dry_run
    )
    if dry_run:
        print(shlex.join([*(["env"] if env else []), *(f"{name}={value}" for name, value in env.items()), *argv]))
        return 0
    return Handover(argv, env)


@command(
    traits=Trait.STARTS_A_CONTAINER | Trait.READS_DATA,
    name="The kernel's name. The default is the folder's and the image's.",
)
def kernel(
    project: Project, image: str = "", name: str = "", site: str = "", json: bool = False, dry_run: bool = False
) -> None:
    """Register an image as a Jupyter kernel, for JupyterHub or a portal.

    torchkiln kernel --image cu121
    """
    from torchkiln.workflows.images import image_to_run
    from torchkiln.workflows.kernel import kernel_folder, register_kernel

    found = image_to_run(project, image, site or None)
    folder = kernel_folder(project, found, name)
    if not dry_run:
        register_kernel(project, found, site, folder)
    said = f"{'would register' if dry_run else 'registered'} the kernel {folder.name} in {folder}"
    show_result(json, {"name": folder.name, "path": str(folder)}, said)


@command(
    traits=Trait.STARTS_A_CONTAINER | Trait.READS_DATA, output="The folder to write; the wrappers go into its bin/."
)
def wrap(
    project: Project, image: str = "", output: str = "", site: str = "", json: bool = False, dry_run: bool = False
) -> None:
    """Write the image's programs as small wrappers, for an editor or any tool that expects a virtual environment.

    torchkiln wrap --image cu121 --output .kiln
    """
    from torchkiln.workflows.images import image_to_run
    from torchkiln.workflows.wrap import programs_of, refuse_foreign_files, write_wrappers

    if not output:
        raise UsageError("where are the wrappers to go?", "name a folder, as in --output .kiln")
    found, folder = image_to_run(project, image, site or None), (project.cwd / output).resolve()
    programs = programs_of(project, found)
    refuse_foreign_files(project, folder, programs)
    if not dry_run:
        write_wrappers(project, found, site, folder)
    python = project.label(folder / "bin/python")
    facts = {"path": project.label(folder), "python": python, "image": project.label(found.path)}
    said = (
        f"{'would write' if dry_run else 'wrote'} {python} and {len(programs) - 1} other wrappers of {facts['image']}"
    )
    show_result(json, facts | {"programs": programs}, said)
