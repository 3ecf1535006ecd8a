"""The one description of how an image is started. Every runtime and every script renders it."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchkiln.catalog.flavors import Variant
from torchkiln.catalog.platforms import own_platform
from torchkiln.image.manifest import PROJECT_VARIABLE
from torchkiln.image.outputs.image import Image
from torchkiln.image.outputs.oci import OciArchive
from torchkiln.image.outputs.sif import SifImage
from torchkiln.project.model import Project
from torchkiln.project.sites import Site
from torchkiln.runtime.binds import asked_mounts
from torchkiln.runtime.mounts import Mount, can_mount, link_targets, parse_bind, path_variables, without_inner_links

MODELS_MARKER = ".torchkiln"
"""This file marks a Hugging Face cache that `download` has filled."""


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    image: Image
    site: Site
    gpu: str
    """This is the vendor whose GPUs the container gets, or "cpu" for none."""
    mounts: tuple[Mount, ...]
    """Those that do not exist where the container starts are left out, and what its variables name is added."""
    workdir: Path | None
    models: Path
    """If `download` has filled this cache by the time that the container starts, the container uses it."""
    env: Mapping[str, str] = field(default_factory=dict)
    """The user has set these for the program. They win over all others."""

    @property
    def command_prefix(self) -> tuple[str, ...]:
        """These words go before the command and set `env`, inside, where no runtime can expand or replace a value."""
        assignments = [f"{name}={value}" for name, value in self.env.items()]
        # sh is there because env would take a program such as ./lr=0.1/train for one more variable.
        return ("env", *assignments, "/bin/sh", "-c", 'exec "$@"', "sh") if assignments else ()

    def with_mount(self, mount: Mount) -> "ContainerSpec":
        return replace(self, mounts=(*self.mounts, mount))

    @property
    def present_mounts(self) -> list[Mount]:
        """These are the mounts for a container that starts here and now."""
        named = map(Mount, path_variables(os.environ | self.variables).values())
        # Of two at one place, the runtime would complain.
        by_place = {mount.target or mount.source: mount for mount in (*named, *map(Mount.here, self.mounts))}
        return [mount for _, mount in sorted(by_place.items()) if os.path.exists(mount.source)]  # noqa: PTH110

    @property
    def variables(self) -> dict[str, str]:
        """These are the variables to set for a container that starts here and now. The user's win over the site's."""
        models = {"HF_HUB_CACHE": str(self.models / "hub")} if (self.models / MODELS_MARKER).exists() else {}
        variables = {name: os.environ.get(name, value) for name, value in self.site.env.items()} | models
        return variables | without_inner_links(os.environ | variables, self.workdir)


def container_spec(
    project: Project, site: Site, image: Image, *, gpu: str = "", account: str = "", in_a_job: bool = False
) -> ContainerSpec:
    settings, root, image = project.settings, project.root, startable(project, site, image, in_a_job=in_a_job)
    binds = [
        parse_bind(bind.replace("{account}", account)) for bind in site.binds if account or "{account}" not in bind
    ]
    ours = [root, settings.logs_dir, settings.results_dir, settings.models_dir]
    folders = [str(path) for path in ours if not any(other in path.parents for other in ours)]
    # A shell that came through a link has that path in $PWD, and so do the user's own commands.
    if (typed := os.environ.get("PWD", "")).startswith("/") and os.path.realpath(typed) == str(root):
        folders.append(typed)
    folders += [*link_targets(root, settings.out_dir), *path_variables(settings.env).values()]
    mounts = [*binds, *map(Mount, folders), *asked_mounts(project)]
    if image.runtime == "host" and (moved := [m for m in mounts if m.target not in ("", m.source) and m not in binds]):
        project.reporter.warn(f"a plain environment has no mounts, so {moved[0].source} is not at {moved[0].target}")
    is_editable = image.manifest and image.manifest.project and not image.manifest.project.included
    return ContainerSpec(
        image=image,
        site=site,
        gpu=gpu or gpu_vendor(image),
        # Of two at one place, the later one counts.
        mounts=tuple({m.target or m.source: m for m in mounts if m.target or can_mount(m.source)}.values()),
        workdir=project.cwd if can_mount(str(root)) else None,
        models=settings.models_dir,
        env={**({PROJECT_VARIABLE: str(root)} if is_editable else {}), **settings.env},
    )


def podman_program(project: Project, site: Site) -> str:
    """Return the podman that the settings or the site's profile ask for, or nothing."""
    named = project.settings.runtime or site.runtime
    return named if Path(named).name.startswith("podman") else ""


def startable(project: Project, site: Site, image: Image, *, in_a_job: bool) -> Image:
    """Give Apptainer a copy of an OCI archive, unless podman is wanted. Its store often fails on a cluster."""
    is_for_this_cpu = not image.manifest or image.manifest.platform == own_platform().name
    if not (isinstance(image, OciArchive) and (in_a_job or is_for_this_cpu)):
        return image
    podman = podman_program(project, site)
    if in_a_job and (project.settings.runtime or site.runtime) == "auto":
        podman = "podman" if shutil.which("podman") or not shutil.which("sbatch") else ""
    return image if podman and (in_a_job or shutil.which(podman)) else SifImage(image.unpacked(project), image.manifest)


def gpu_vendor(image: Image) -> str:
    """Return the vendor that an image is built for. Someone else's image gets this host's GPUs."""
    return Variant(image.manifest.variant).vendor if image.manifest else host_vendor()


def host_vendor() -> str:
    return "nvidia" if Path("/dev/nvidiactl").exists() else "amd" if Path("/dev/kfd").exists() else "cpu"
