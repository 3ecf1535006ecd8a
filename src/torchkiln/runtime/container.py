"""The one description of how an image is started. Every runtime and every script renders it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from string import Template

from torchkiln.flavors import Variant
from torchkiln.image.manifest import PREFIX
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import find_image
from torchkiln.project import Project
from torchkiln.sites import Site, find_site

MODELS_MARKER = ".torchkiln"
"""This file marks a Hugging Face cache that `download` has filled."""


@dataclass(frozen=True)
class Mount:
    source: str
    target: str = ""
    """With no target, the folder has the same path inside."""
    read_only: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.target or self.source}{':ro' if self.read_only else ''}"


@dataclass(frozen=True, kw_only=True)
class ContainerSpec:
    image: Image
    site: Site
    gpu: str
    """This is the vendor whose GPUs the container gets, or "cpu" for none."""
    mounts: tuple[Mount, ...]
    """Those that do not exist where the container starts are left out."""
    workdir: Path | None
    models: Path
    """If `download` has filled this cache by the time that the container starts, the container uses it."""

    def with_mount(self, mount: Mount) -> "ContainerSpec":
        return replace(self, mounts=(*self.mounts, mount))

    @property
    def present_mounts(self) -> list[Mount]:
        """These are the mounts for a container that starts here and now."""
        return [mount for mount in self.mounts if os.path.exists(mount.source)]  # noqa: PTH110

    @property
    def variables(self) -> dict[str, str]:
        """These are the variables to set for a container that starts here and now."""
        return {"HF_HUB_CACHE": str(self.models / "hub")} if (self.models / MODELS_MARKER).exists() else {}


def find_container(project: Project, image: str, site: str = "") -> ContainerSpec:
    """Describe the container for the values of --image and --site."""
    return container_spec(project, find_site(project, site), find_image(project, image))


def container_spec(project: Project, site: Site, image: Image, *, gpu: str = "", account: str = "") -> ContainerSpec:
    settings = project.settings
    binds = (expand(bind, os.environ) for bind in site.binds if account or "{account}" not in bind)
    ours = [project.root, settings.logs_dir, settings.results_dir, settings.models_dir]
    outermost = [str(path) for path in ours if not any(other in path.parents for other in ours)]
    folders = [*(bind.replace("{account}", account) for bind in binds if bind), *outermost]
    return ContainerSpec(
        image=image,
        site=site,
        gpu=gpu or gpu_vendor(image),
        mounts=tuple(map(Mount, filter(can_mount, dict.fromkeys(folders)))),
        workdir=project.root if can_mount(str(project.root)) else None,
        models=settings.models_dir,
    )


def gpu_vendor(image: Image) -> str:
    """Return the vendor that an image is built for. Someone else's image gets this host's GPUs."""
    return Variant(image.manifest.variant).vendor if image.manifest else host_vendor()


def host_vendor() -> str:
    return "nvidia" if Path("/dev/nvidiactl").exists() else "amd" if Path("/dev/kfd").exists() else "cpu"


def can_mount(folder: str) -> bool:
    """A folder cannot go over the image's own system, or hold a character that --bind splits at."""
    path = Path(folder)
    system = path.parts[1:2] in ((), ("usr",), ("etc",), ("proc",), ("sys",), ("dev",))
    return not (system or path == PREFIX.parent or path.is_relative_to(PREFIX) or re.search(r'[,:"]', folder))


def expand(text: str, environ: Mapping[str, str]) -> str:
    """Fill in a text's $VARIABLES. The result is empty if one is not set."""
    try:
        return Template(text).substitute(environ)
    except (KeyError, ValueError):
        return ""
