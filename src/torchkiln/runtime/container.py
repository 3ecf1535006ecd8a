"""The one description of how an image is started. Every runtime and every script renders it."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.flavors import Variant
from torchkiln.image.outputs.image import Image
from torchkiln.project import Project
from torchkiln.runtime.mounts import Mount, can_mount, link_targets, parse_bind, path_variables
from torchkiln.sites import Site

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
        return {name: os.environ.get(name, value) for name, value in self.site.env.items()} | models


def container_spec(project: Project, site: Site, image: Image, *, gpu: str = "", account: str = "") -> ContainerSpec:
    settings, root = project.settings, project.root
    binds = [
        parse_bind(bind.replace("{account}", account)) for bind in site.binds if account or "{account}" not in bind
    ]
    ours = [root, settings.logs_dir, settings.results_dir, settings.models_dir]
    folders = [str(path) for path in ours if not any(other in path.parents for other in ours)]
    # A shell that came through a link has that path in $PWD, and so do the user's own commands.
    if (typed := os.environ.get("PWD", "")).startswith("/") and os.path.realpath(typed) == str(root):
        folders.append(typed)
    mounts = [*binds, *map(Mount, folders), *map(Mount, link_targets(root, settings.out_dir))]
    return ContainerSpec(
        image=image,
        site=site,
        gpu=gpu or gpu_vendor(image),
        mounts=tuple(mount for mount in dict.fromkeys(mounts) if mount.target or can_mount(mount.source)),
        workdir=root if can_mount(str(root)) else None,
        models=settings.models_dir,
    )


def gpu_vendor(image: Image) -> str:
    """Return the vendor that an image is built for. Someone else's image gets this host's GPUs."""
    return Variant(image.manifest.variant).vendor if image.manifest else host_vendor()


def host_vendor() -> str:
    return "nvidia" if Path("/dev/nvidiactl").exists() else "amd" if Path("/dev/kfd").exists() else "cpu"
