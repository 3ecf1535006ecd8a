"""Running commands in an image, with whichever runtime and mode works on this host."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torchkiln import process
from torchkiln.errors import NO_NAMESPACES, Unavailable
from torchkiln.flavors import Variant
from torchkiln.image.manifest import PREFIX
from torchkiln.image.store import Image
from torchkiln.project import Project

GPU_FLAGS = {"nvidia": "--nv", "amd": "--rocm"}
MODELS_MARKER = ".torchkiln"
"""Marks a Hugging Face cache that `download` has filled."""

# Root without every capability, as in many CI containers, needs one of the last two.
_MODES: tuple[tuple[str, ...], ...] = ((), ("--userns",), ("--no-privs",))
_NO_MOUNT = re.compile(r"fuse|squashfs|loop device", re.IGNORECASE)


class CannotRun(Unavailable):
    """This host cannot start containers."""


class Launcher(Protocol):
    """Runs commands in one image."""

    def capture(self, command: Sequence[str]) -> process.ProcessResult: ...

    def run_attached(self, command: Sequence[str]) -> int: ...

    def command_line(self, command: Sequence[str]) -> list[str]:
        """The same as a user would type it."""


@dataclass(frozen=True)
class ArgvLauncher:
    """A launcher that puts some words before the command."""

    prefix: tuple[str | Path, ...]
    env: dict[str, str]

    def capture(self, command: Sequence[str]) -> process.ProcessResult:
        return process.capture([*self.prefix, *command], env=self.env)

    def run_attached(self, command: Sequence[str]) -> int:
        return process.run_attached([*self.prefix, *command], env=self.env)

    def command_line(self, command: Sequence[str]) -> list[str]:
        return [*map(str, self.prefix), *command]


def gpu_vendor(image: Image) -> str:
    if image.manifest:
        return Variant(image.manifest.variant).vendor
    # Someone else's image gets this host's GPUs.
    return _host_vendor()


def _host_vendor() -> str:
    return "nvidia" if Path("/dev/nvidiactl").exists() else "amd" if Path("/dev/kfd").exists() else "cpu"


def gpu_flags(image: Image) -> list[str]:
    return [flag for vendor, flag in GPU_FLAGS.items() if vendor == gpu_vendor(image)]


def site_runtimes(project: Project) -> list[Path]:
    names = [project.settings.runtime] if project.settings.runtime else ["apptainer", "singularity"]
    return list(dict.fromkeys(Path(found) for name in names if (found := shutil.which(name))))


@contextmanager
def launcher(
    project: Project, image: Image, binds: Sequence[str] = (), *, offline: bool = False, with_smi: bool = False
) -> Iterator[Launcher]:
    """`with_smi` brings the host's nvidia-smi even into an image that cannot use its GPUs."""
    home = project.settings.models_dir
    models = {"HF_HUB_CACHE": str(home / "hub")} if (home / MODELS_MARKER).exists() else {}
    if image.is_plain_environment:
        yield ArgvLauncher((image.path.resolve() / "bin/torchkiln-exec",), dict(os.environ) | models)
        return
    if image.tag:
        from torchkiln.runtime.docker import DockerLauncher

        folders = [f"{folder}:{folder}" for folder in _current_folder()]
        yield DockerLauncher(project.reporter, image, gpu_vendor(image), folders, binds)
        return
    with project.cache.scratch() as work:
        program, mode = working_mode(project, image, offline=offline)
        if "--unsquash" in mode:
            project.reporter.note("this host cannot mount images, so each run unpacks it first, which is slow")
        # An image that has to be unpacked would fill a small /tmp.
        env = dict.fromkeys(("APPTAINER_TMPDIR", "SINGULARITY_TMPDIR"), str(work)) | _env_with_helpers(program) | models
        folders = [*_current_folder(), *filter(can_bind, models.values())]
        flags = ["--nv"] if with_smi and _host_vendor() == "nvidia" else []
        options = [*mode, *(f"--bind={bind}" for bind in (*folders, *binds)), *dict.fromkeys(gpu_flags(image) + flags)]
        yield ArgvLauncher((program, "--quiet", "exec", *options, image.path), env)


def working_mode(project: Project, image: Image, *, offline: bool = False) -> tuple[Path, tuple[str, ...]]:
    """The first runtime that can start the image here, and the options that it needs."""
    said = ""
    for program in _runtimes(project, offline):
        for mode in _MODES if os.geteuid() == 0 else _MODES[:2]:
            argv: process.Argv = [program, "--quiet", "exec", *mode, image.path, "/bin/sh", "-c", ":"]
            probe = process.capture(argv, env=_env_with_helpers(program))
            if probe.code == 0:
                return program, mode
        said = probe.tail
        if _NO_MOUNT.search(said) and not NO_NAMESPACES.search(said):
            return program, ("--unsquash",)
    if NO_NAMESPACES.search(said):
        raise CannotRun(
            "this host cannot run containers: it blocks user namespaces",
            "load the site's own runtime (module load apptainer), try a compute node, or build with --format env",
            said,
        )
    raise CannotRun(f"no container runtime here can start {project.label(image.path)}", "is the file whole?", said)


def _env_with_helpers(program: Path) -> dict[str, str]:
    """Apptainer looks for squashfuse and its other helpers on PATH."""
    return dict(os.environ) | {"PATH": f"{os.environ.get('PATH', os.defpath)}:{program.parent}"}


def _runtimes(project: Project, offline: bool) -> Iterator[Path]:
    from torchkiln.conda.toolchain import tool  # slow to import, and not needed to name a runtime

    site = site_runtimes(project)
    yield from site
    if not project.settings.runtime:
        yield tool(project, "apptainer", offline=offline)
    elif not site:
        raise Unavailable(
            f"the runtime {project.settings.runtime!r} is not on PATH", "load its module, or unset `runtime`"
        )


def can_bind(folder: str) -> bool:
    """Not over the image's own system, and not with a character that --bind splits at."""
    path = Path(folder)
    system = path.parts[1:2] in ((), ("usr",), ("etc",), ("proc",), ("sys",), ("dev",))
    return not (system or path == PREFIX.parent or path.is_relative_to(PREFIX) or re.search(r'[,:"]', folder))


def _current_folder() -> list[str]:
    """A runtime leaves the current folder out when the image has no mount point for it."""
    return list(filter(can_bind, [str(Path.cwd())]))
