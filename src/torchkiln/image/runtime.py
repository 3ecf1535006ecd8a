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
from torchkiln.conda.toolchain import tool
from torchkiln.errors import Unavailable
from torchkiln.flavors import Variant
from torchkiln.image.builds import Image
from torchkiln.project import Project

GPU_FLAGS = {"nvidia": "--nv", "amd": "--rocm"}

# Root without every capability, as in many CI containers, needs one of the last two.
_MODES: tuple[tuple[str, ...], ...] = ((), ("--userns",), ("--no-privs",))
NO_NAMESPACES = re.compile(r"user namespace|max_user_namespaces|No setuid installation|uid_map")
_NO_MOUNT = re.compile(r"fuse|squashfs|loop device", re.IGNORECASE)


class CannotRun(Unavailable):
    """This host cannot start containers."""


class Launcher(Protocol):
    """Runs commands in one image."""

    def capture(self, command: Sequence[str]) -> process.Finished: ...

    def hand_over(self, command: Sequence[str]) -> int: ...

    def command_line(self, command: Sequence[str]) -> list[str]:
        """The same as a user would type it."""


@dataclass(frozen=True)
class Prefixed:
    """A launcher that puts some words before the command."""

    prefix: tuple[str | Path, ...]
    env: dict[str, str]

    def capture(self, command: Sequence[str]) -> process.Finished:
        return process.capture([*self.prefix, *command], env=self.env)

    def hand_over(self, command: Sequence[str]) -> int:
        return process.hand_over([*self.prefix, *command], env=self.env)

    def command_line(self, command: Sequence[str]) -> list[str]:
        return [*map(str, self.prefix), *command]


def gpu_vendor(image: Image) -> str:
    if image.manifest:
        return Variant(image.manifest.variant).vendor
    # Someone else's image gets this host's GPUs.
    return "nvidia" if Path("/dev/nvidiactl").exists() else "amd" if Path("/dev/kfd").exists() else "cpu"


def gpu_flags(image: Image) -> list[str]:
    return [flag for vendor, flag in GPU_FLAGS.items() if vendor == gpu_vendor(image)]


def site_runtimes(project: Project) -> list[Path]:
    names = [project.settings.runtime] if project.settings.runtime else ["apptainer", "singularity"]
    return list(dict.fromkeys(Path(found) for name in names if (found := shutil.which(name))))


@contextmanager
def launcher(project: Project, image: Image, binds: Sequence[str] = (), *, offline: bool = False) -> Iterator[Launcher]:
    if image.is_plain_environment:
        yield Prefixed((image.path.resolve() / "bin/torchkiln-exec",), dict(os.environ))
        return
    if image.tag:
        from torchkiln.image.docker_run import DockerLauncher

        folders = [f"{folder}:{folder}" for folder in _current_folder()]
        yield DockerLauncher(project.reporter, image, gpu_vendor(image), folders, binds)
        return
    with project.scratch() as work:
        # An image that has to be unpacked would fill a small /tmp.
        env = dict.fromkeys(("APPTAINER_TMPDIR", "SINGULARITY_TMPDIR"), str(work)) | dict(os.environ)
        options = [*(f"--bind={bind}" for bind in (*_current_folder(), *binds)), *gpu_flags(image)]
        yield _find_launcher(project, image, options, env, offline)


def _find_launcher(
    project: Project, image: Image, options: Sequence[str], env: dict[str, str], offline: bool
) -> Launcher:
    said = ""
    for program in _runtimes(project, offline):
        # Apptainer looks for squashfuse and its other helpers on PATH.
        helped = env | {"PATH": f"{env.get('PATH', os.defpath)}:{program.parent}"}
        for mode in _MODES if os.geteuid() == 0 else _MODES[:2]:
            probe = Prefixed((program, "--quiet", "exec", *mode, image.path), helped).capture(["/bin/sh", "-c", ":"])
            if probe.code == 0:
                return Prefixed((program, "--quiet", "exec", *mode, *options, image.path), helped)
        said = probe.tail
        if _NO_MOUNT.search(said) and not NO_NAMESPACES.search(said):
            project.reporter.note("this host cannot mount images, so each run unpacks it first, which is slow")
            return Prefixed((program, "--quiet", "exec", "--unsquash", *options, image.path), helped)
    if NO_NAMESPACES.search(said):
        raise CannotRun(
            "this host cannot run containers: it blocks user namespaces",
            "load the site's own runtime (module load apptainer), try a compute node, or build with --format env",
            said,
        )
    raise CannotRun(f"no container runtime here can start {project.label(image.path)}", "is the file whole?", said)


def _runtimes(project: Project, offline: bool) -> Iterator[Path]:
    site = site_runtimes(project)
    yield from site
    if not project.settings.runtime:
        yield tool(project, "apptainer", offline=offline)
    elif not site:
        raise Unavailable(
            f"the runtime {project.settings.runtime!r} is not on PATH", "load its module, or unset `runtime`"
        )


def _current_folder() -> list[str]:
    """A runtime leaves the current folder out when the image has no mount point for it."""
    here = str(Path.cwd())
    system = Path(here).parts[1:2] in ((), ("usr",), ("opt",), ("etc",), ("proc",), ("sys",), ("dev",))
    return [] if system or re.search(r'[,:"]', here) else [here]
