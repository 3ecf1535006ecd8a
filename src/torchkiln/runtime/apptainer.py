"""Apptainer and SingularityCE, in whichever mode works on this host."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from torchkiln.catalog.platforms import own_platform
from torchkiln.conda.toolchain import tool, toolchain_prefix
from torchkiln.image.outputs.image import Image
from torchkiln.project.memo import memoize_on_disk
from torchkiln.project.model import Project
from torchkiln.runtime.quick_start import host_rights
from torchkiln.system import process
from torchkiln.system.errors import NO_NAMESPACES, Unavailable
from torchkiln.system.waiting import waiting_for
from torchkiln.system.watching import state_of, watch

GPU_FLAGS = {"nvidia": ["--nv"], "amd": ["--rocm"], "cpu": []}

# Root without every capability, as in many CI containers, needs one of the last two.
_MODES: tuple[tuple[str, ...], ...] = ((), ("--userns",), ("--no-privs",))
# Apptainer's starter can hang, very rarely, before it mounts the image. The next mode is then tried.
_PROBE_SECONDS = 90
_NO_MOUNT = re.compile(r"fuse|squashfs|loop device", re.IGNORECASE)


class CannotRun(Unavailable):
    """This host cannot start containers."""


@dataclass(frozen=True)
class Mode:
    """A runtime that can start images on this host, and the options that it needs for that."""

    program: Path
    options: tuple[str, ...] = ()

    @property
    def variables(self) -> dict[str, str]:
        """Return the PATH on which Apptainer finds squashfuse and its other helpers."""
        path = os.environ.get("PATH", os.defpath)
        return {} if str(self.program.parent) in path.split(":") else {"PATH": f"{path}:{self.program.parent}"}


def refuse_another_cpu(project: Project, image: Image, vendor: str) -> None:
    if image.manifest and image.manifest.platform != (here := own_platform().name):
        label, platform = project.label(image.path), image.manifest.platform
        gpu = "".join(f" {flag}" for flag in GPU_FLAGS[vendor])
        quoted = shlex.quote(label)
        start = f"apptainer exec{gpu} {quoted}" if image.kind == "sif" else f"torchkiln run --image {quoted} --"
        hint = f"check it on a {platform} node: {start} torchkiln-doctor"
        raise CannotRun(f"{label} is for {platform} CPUs, and this host is {here}", hint)


def chosen_runtime(project: Project) -> str:
    """Return the setting `runtime`, unless it names one for another format."""
    return "" if re.match("podman|enroot|pyxis", Path(project.settings.runtime).name) else project.settings.runtime


def site_runtimes(project: Project) -> list[Path]:
    names = [chosen] if (chosen := chosen_runtime(project)) else ["apptainer", "singularity"]
    return list(dict.fromkeys(Path(found) for name in names if (found := shutil.which(name))))


def working_mode(project: Project, image: Image, *, offline: bool = False) -> Mode:
    """Return the first runtime and mode that can start the image here. That takes a start, so it is remembered."""
    refuse_another_cpu(project, image, "cpu")

    def probe() -> tuple[str, tuple[str, ...]]:
        mode = _probe(project, image, offline)
        return str(mode.program), mode.options

    program, options = memoize_on_disk(project, _probe_cache_key(project, image), probe)
    return Mode(Path(program), tuple(options))


def _probe_cache_key(project: Project, image: Image) -> list[object]:
    """Return all that decides whether a runtime can start an image: the two themselves, the host and our rights."""
    prefix = toolchain_prefix(project)
    ours = [prefix / name for name in ("bin/apptainer", "bin", "lib", "libexec/apptainer/bin/starter")]
    programs = [*site_runtimes(project), *ours, Path("/dev/fuse")]
    watch(*programs, *os.get_exec_path())  # a runtime may be installed on PATH later
    return [
        [[str(path), state_of(path)] for path in programs],
        [chosen_runtime(project), (state_of(image.path) or [])[:3]],
        host_rights(),
        {name: value for name, value in os.environ.items() if name.startswith(("APPTAINER_", "SINGULARITY_"))},
    ]


def _probe(project: Project, image: Image, offline: bool) -> Mode:
    said = ""
    for program in _runtimes(project, offline):
        for options in _MODES if os.geteuid() == 0 else _MODES[:2]:
            # Apptainer names its own folder among an overlay's options, where these characters are separators.
            mode = Mode(program, (*options, "--underlay") if re.search("[,:]", str(program)) else options)
            argv: process.Argv = [program, "--quiet", "exec", *mode.options, image.path, "/bin/sh", "-c", ":"]
            with waiting_for(f"{program.name} to start {project.label(image.path)}"):
                probe = process.capture(argv, env=os.environ | mode.variables, time_limit=_PROBE_SECONDS)
            if probe.code == 0:
                return mode
        said = probe.tail
        if _NO_MOUNT.search(said) and not NO_NAMESPACES.search(said):
            return Mode(program, ("--unsquash",))
    if NO_NAMESPACES.search(said):
        hint = "load the site's own runtime (module load apptainer), try a compute node, or build with --format env"
        raise CannotRun("this host cannot run containers: it blocks user namespaces", hint, said)
    if re.search("[,:]", str(project.cache.root)) and not project.settings.runtime:
        message = f"Apptainer cannot run from the cache {project.cache.root}, whose path has a comma or a colon"
        raise CannotRun(message, "set TORCHKILN_CACHE to another folder, or load the site's own runtime", said)
    raise CannotRun(f"no container runtime here can start {project.label(image.path)}", "is the file whole?", said)


def _runtimes(project: Project, offline: bool) -> Iterator[Path]:
    site, chosen = site_runtimes(project), chosen_runtime(project)
    yield from site
    if not chosen:
        yield tool(project, "apptainer", offline=offline)
    elif not site:
        raise Unavailable(f"the runtime {chosen!r} is not on PATH", "load its module, or unset `runtime`")
