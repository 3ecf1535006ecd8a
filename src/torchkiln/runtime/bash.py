"""A container as bash, for jobs, shells and kernels, which start it later and on another machine."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from torchkiln.catalog.platforms import find_platform
from torchkiln.project.model import Project
from torchkiln.runtime import apptainer
from torchkiln.runtime.container import ContainerSpec, podman_program
from torchkiln.runtime.mounts import PATH_VARIABLES, SYSTEM_FOLDERS, Deferred, filled_in
from torchkiln.system.errors import KilnError

_TEMPLATES = Path(__file__).with_name("templates")


class Verbatim(str):
    """This text goes into a script as it is."""


@dataclass(frozen=True)
class NodeRuntime:
    """How a node starts images."""

    program: str
    """This is a program's name, `auto` for whichever Apptainer the node has, `pyxis`, or `env` for no runtime."""
    mode: tuple[str, ...] = ()
    fallback: Path | None = None
    """This runtime works here, and serves a node that has none on its PATH."""

    @property
    def family(self) -> str:
        """This names the template that starts a command."""
        if self.program in ("env", "pyxis"):
            return self.program
        return "podman" if Path(self.program).name.startswith("podman") else "apptainer"


def node_runtime(project: Project, spec: ContainerSpec, *, on_cluster: bool) -> NodeRuntime:
    """Choose the nodes' runtime. They are taken to be like this host, unless the site loads it from a module."""
    if spec.image.runtime == "host":
        return NodeRuntime("env")
    if spec.image.runtime == "podman":
        return NodeRuntime(podman_program(project, spec.site) or "podman")
    program = apptainer.chosen_runtime(project) or (spec.site.runtime if spec.site.format == "sif" else "auto")
    if not spec.site.modules and (on_cluster or program == "auto"):
        with suppress(KilnError):
            mode = apptainer.working_mode(project, spec.image)
            if program in ("auto", mode.program.name, str(mode.program)):
                on_every_path = str(mode.program.parent) in os.defpath.split(":")
                return NodeRuntime(program, mode.options, None if on_every_path else mode.program)
    return NodeRuntime(program)


def render(template: Path, spec: ContainerSpec, runtime: NodeRuntime, **values: object) -> str:
    """Fill in a script's template, which can include container.sh.j2. Whatever it prints is quoted for the shell."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader([template.parent, _TEMPLATES]),
        finalize=_as_words,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        comment_start_string="{##",  # bash has ${#array[@]}
    )
    shared = {
        "options": apptainer.exec_options(spec, runtime.mode),
        "local_dir": _with_variables(filled_in(spec.site.local_dir), "/tmp"),
        "image_dir": Deferred(spec.site.image_dir),
        "path_variables": PATH_VARIABLES,
        "system_folders": SYSTEM_FOLDERS,
        "machine": find_platform(spec.image.manifest.platform).machine if spec.image.manifest else "",
        "node_cache": True,
        "snapshot": None,
        "tags": {spec.image.path: spec.image.manifest.tag} if spec.image.manifest else {},
    }
    return templates.get_template(template.name).render(shared | values, container=spec, runtime=runtime)


def start_script(spec: ContainerSpec, runtime: NodeRuntime) -> str:
    """Return a script that runs its arguments in the image, on this host."""
    here = replace(spec, site=spec.site.model_copy(update={"modules": ()}))
    return render(_TEMPLATES / "start.sh.j2", here, runtime, node_cache=False)


def shell_script(spec: ContainerSpec, runtime: NodeRuntime, command: Sequence[str]) -> str:
    return render(_TEMPLATES / "shell.sh.j2", spec, runtime, command=tuple(command))


def kernel_script(spec: ContainerSpec, runtime: NodeRuntime) -> str:
    return render(_TEMPLATES / "kernel.sh.j2", spec, runtime)


def wrapper_script(spec: ContainerSpec, runtime: NodeRuntime, folder: Path) -> str:
    """A wrapper hands its process to the program, so nothing would be left to remove a cache on the node."""
    return render(_TEMPLATES / "wrapper.sh.j2", spec, runtime, wrappers=folder, node_cache=False)


def quote(word: str) -> str:
    """Quote one word for bash. sbatch refuses a script with a carriage return in it, so such characters are escaped."""
    if not re.search(r"[\x00-\x1f\x7f\udc80-\udcff]", word):
        return shlex.quote(word)
    plain = {byte: chr(byte) for byte in range(32, 127)} | {10: r"\n", 39: r"\'", 92: r"\\"}
    return "$'" + "".join(plain.get(byte, rf"\x{byte:02x}") for byte in word.encode(errors="surrogateescape")) + "'"


def _with_variables(path: str, otherwise: str) -> str:
    """Quote a deferred path so that bash fills in its variables, with `otherwise` for one that is not set."""
    if not isinstance(path, Deferred):
        return path
    parts = re.split(r"\$\{?([A-Za-z_]\w*)\}?", path)
    return Verbatim(
        "".join(f'"${{{part}:-{otherwise}}}"' if n % 2 else part and quote(part) for n, part in enumerate(parts))
    )


def _as_words(value: object) -> str:
    if isinstance(value, Deferred):
        return _with_variables(value, "/unset")
    if isinstance(value, Verbatim):
        return value
    return " ".join(map(_as_words, value)) if isinstance(value, list | tuple) else quote(str(value))
