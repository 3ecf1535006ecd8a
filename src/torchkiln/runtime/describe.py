"""Deciding what a run gets, from the project, the site and the image. The result is a RunSpec."""

import os
import sys
from pathlib import Path

from torchkiln.catalog.flavors import Variant
from torchkiln.catalog.platforms import find_platform
from torchkiln.image.in_use import USES
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.project.sites import Site
from torchkiln.runtime.apptainer import refuse_another_cpu
from torchkiln.runtime.binds import asked_mounts
from torchkiln.runtime.data import asked_data, refuse_a_runtime_that_cannot_mount
from torchkiln.runtime.mounts import can_mount, filled_in, link_targets, parse_bind, path_variables
from torchkiln.runtime.run_spec import WAYS, ImageRef, Mount, RunSpec, RuntimeChoice, Way
from torchkiln.runtime.runtimes import RUNTIMES, Situation, choose_runtime, for_apptainer
from torchkiln.system.errors import InputError

_PREPARE_JOBS = (sys.executable, "-I", "-Xutf8", "-m", "torchkiln.cli.prepare_jobs")


def describe_run(
    project: Project, site: Site, image: Image, way: Way = "run", *, account: str = "", offline: bool = False
) -> RunSpec:
    """Return the spec of a run with no command yet. `account` fills in the site's binds."""
    traits, manifest, out = WAYS[way], image.manifest, project.settings.out_dir
    if not traits.loads_modules:
        refuse_another_cpu(project, image, gpu_vendor(image))
    runtime = choose_runtime(Situation(project, site, image, way, offline))
    mounts = _mounts(project, site, account)
    _refuse_what_cannot_be_mounted(runtime, mounts)
    if data := asked_data(project):
        refuse_a_runtime_that_cannot_mount(project, site, image, way, runtime, data[0])
    is_editable = manifest and manifest.project and not manifest.project.included
    follows_the_caller = way in ("wrapper", "kernel") or not can_mount(str(project.root))
    return RunSpec(
        way=way,
        image=image_ref(project, image, runtime),
        runtime=runtime,
        gpu=gpu_vendor(image),
        workdir="" if follows_the_caller else str(project.cwd),
        project=str(project.root) if is_editable else "",
        mounts=mounts,
        data=data,
        modules=site.modules if traits.loads_modules else (),
        libraries=site.libraries,
        site_env=site.env,
        env=dict(project.settings.env),
        local_dir=filled_in(site.local_dir) or site.local_dir,
        models=str(project.settings.models_dir),
        uses=str(out / USES) if image.path.is_relative_to(out) and way != "job" else "",
        prepare_jobs=() if way == "job" else (*_PREPARE_JOBS, str(project.root), site.name),
    )


def image_ref(project: Project, image: Image, runtime: RuntimeChoice) -> ImageRef:
    """Return the image as this runtime is to be given it."""
    path = str((for_apptainer(project, image) if runtime.name == "apptainer" else image).path)
    if not (manifest := image.manifest):
        return ImageRef(path=path, tag=image.tag)
    return ImageRef(path=path, id=manifest.id, tag=manifest.tag, machine=find_platform(manifest.platform).machine)


def gpu_vendor(image: Image) -> str:
    """Return the vendor that an image is built for. Someone else's image gets this host's GPUs."""
    return Variant(image.manifest.variant).vendor if image.manifest else host_vendor()


def host_vendor() -> str:
    return "nvidia" if Path("/dev/nvidiactl").exists() else "amd" if Path("/dev/kfd").exists() else "cpu"


def _mounts(project: Project, site: Site, account: str) -> tuple[Mount, ...]:
    """Return the site's binds, the project's folders and the user's binds. Of two at one place, the later counts."""
    settings, root = project.settings, project.root
    binds = [bind.replace("{account}", account) for bind in site.binds if account or "{account}" not in bind]
    ours = [root, settings.logs_dir, settings.results_dir, settings.models_dir]
    folders = [str(path) for path in ours if not any(other in path.parents for other in ours)]
    # A shell that came through a link has that path in $PWD, and so do the user's own commands.
    if (typed := os.environ.get("PWD", "")).startswith("/") and os.path.realpath(typed) == str(root):
        folders.append(typed)
    folders += [*link_targets(root, settings.out_dir), *path_variables(settings.env).values()]
    mounts = [*map(parse_bind, binds), *(Mount(source=folder) for folder in folders), *asked_mounts(project)]
    return tuple({m.target or m.source: m for m in mounts if m.target or can_mount(m.source)}.values())


def _refuse_what_cannot_be_mounted(runtime: RuntimeChoice, mounts: tuple[Mount, ...]) -> None:
    for mount in mounts:
        if found := set(mount.source + mount.target) & set(RUNTIMES[runtime.name].unmountable):
            message = f"{runtime.name} cannot mount {mount.source}, as its path has {min(found)!r} in it"
            raise InputError(message, "rename the folder")
        if runtime.name == "env" and mount.required and (mount.target not in ("", mount.source) or mount.read_only):
            what = "read-only" if mount.read_only else f"at {mount.target}"
            message = f"a plain environment has no mounts, so it cannot show {mount.source} {what}"
            raise InputError(message, f"write the bind as plain {mount.source} and use that path, or run a SIF")
