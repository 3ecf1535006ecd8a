"""From images and resources to a checked job."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.cluster import allocation, slurm
from torchkiln.cluster.allocation import Allocation, ResourceRequest
from torchkiln.cluster.compatibility import Placement, Problem, format_problems, refuse, torch_problems
from torchkiln.cluster.script import Container, Work, batch_script
from torchkiln.cluster.sinfo import draft_profile
from torchkiln.errors import InputError, KilnError
from torchkiln.flavors import Variant
from torchkiln.image.store import Image, resolve_store_path
from torchkiln.project import Project
from torchkiln.runtime import apptainer
from torchkiln.sites import Site


@dataclass(frozen=True)
class JobPlan:
    name: str
    allocation: Allocation
    images: tuple[Path, ...]
    script: str


def plan_job(
    project: Project,
    site: Site,
    images: Sequence[Image],
    resources: ResourceRequest,
    work: Work,
    name: str,
    *,
    check: bool,
) -> JobPlan:
    spreads = work.kind in ("each", "distributed", "bench")
    job = plan_allocation(project, site, images, resources, check=check, fills_node=spreads)
    if work.kind == "each" and len(work.argv) < job.gpus * resources.nodes:
        project.reporter.warn(f"{len(work.argv)} command(s) leave some of the {job.gpus * resources.nodes} GPUs idle")
    if not spreads and resources.nodes > 1:
        project.reporter.warn("the command runs once on each node; --distributed would start torchrun across them")
    if check and all(image.manifest for image in images):
        on_gpu = [job.gpus and apptainer.gpu_vendor(image) != "cpu" for image in images]
        work = replace(work, doctor=tuple("cuda" if each else "cpu" for each in on_gpu))
    elif check:
        project.reporter.note("an image that torchkiln did not build has no doctor, so the job does not check its node")
    container = container_for(project, job, images)
    container = replace(container, binds=(*container.binds, *map(str, work.folders)))
    if (container.models / apptainer.MODELS_MARKER).exists() and "HF_HUB_OFFLINE" not in os.environ:
        project.reporter.note(
            f"the job uses the models in {container.models}, offline; HF_HUB_OFFLINE=0 lets it connect"
        )
    if not name:
        name = re.sub(r"[^\w.-]", "_", images[0].manifest.name if images[0].manifest else images[0].path.stem)
    logs = project.settings.logs_dir
    if re.search(r"[\x00-\x1f\\]", f"{project.root}{logs}"):
        raise InputError("Slurm cannot take a folder whose path has a line break or a backslash", "rename the folder")
    return JobPlan(name, job, container.images, batch_script(name, project.root, logs, job, container, work))


def plan_allocation(
    project: Project, site: Site, images: Sequence[Image], resources: ResourceRequest, *, check: bool, **use: bool
) -> Allocation:
    for_gpus = [image for image in images if not image.manifest or apptainer.gpu_vendor(image) != "cpu"]
    job = allocation.allocate(with_live_partitions(site), resources, wants_gpu=bool(for_gpus), **use)
    if any(image.tag for image in images):
        raise InputError("a job cannot run a Docker image", "build it with --format sif")
    if check:
        found = [problem for image in images for problem in image_problems(job.place, image, on_gpus=job.gpus > 0)]
        refuse([*found, *allocation.problems(job)])
    for caution in allocation.cautions(job):
        project.reporter.warn(caution)
    if job.gpus and not for_gpus:
        project.reporter.warn("this image's torch is CPU only, so the job's GPUs will be paid for and idle")
    return job


def image_problems(place: Placement, image: Image, *, on_gpus: bool = True) -> Iterator[Problem]:
    if manifest := image.manifest:
        if on_gpus:
            yield from torch_problems(place, Variant(manifest.variant), manifest.torch.release)
        yield from format_problems(place.site, manifest.kind, manifest.compress)


def with_live_partitions(site: Site) -> Site:
    """A profile that lists no partitions gets them from Slurm, which would accept too long a job and never run it."""
    if not site.partitions and slurm.available():
        with suppress(KilnError, ValueError):
            drafted = Site.model_validate({"name": "", "title": "", **draft_profile(slurm.partition_listing())})
            chosen = {key: getattr(site, key) or getattr(drafted, key) for key in ("partition", "cpu_partition")}
            return site.model_copy(update={"partitions": drafted.partitions, **chosen})
    return site


def container_for(project: Project, job: Allocation, images: Sequence[Image]) -> Container:
    site = job.site
    if len({image.is_plain_environment for image in images}) > 1:
        raise InputError("one job cannot mix images and plain environments", "submit them one kind at a time")
    vendors = {apptainer.gpu_vendor(image) for image in images if image.manifest} - {"cpu"}
    if not all(image.manifest for image in images):
        vendors = {"amd" if any(gpu.startswith("gfx") for gpu in job.place.gpus.values()) else "nvidia"}
    program = "env" if images[0].is_plain_environment else project.settings.runtime or site.runtime
    if program == "env" and not images[0].is_plain_environment:  # which only --no-check lets through
        program = "auto"
    # A module's runtime may exist only on the nodes, so what works here says nothing about it.
    mode, fallback = ((), None) if program == "env" or site.modules else _as_on_this_host(project, images[0], program)
    flags = [apptainer.GPU_FLAGS[vendor] for vendor in sorted(vendors) if site.gpu_flag]
    account = job.resources.account
    binds = [allocation.expanded(bind, os.environ) for bind in site.binds if account or "{account}" not in bind]
    ours = [project.root, project.settings.logs_dir, project.settings.results_dir]
    outermost = [str(path) for path in ours if not any(other in path.parents for other in ours)]
    return Container(
        images=tuple(resolve_store_path(project, image) for image in images),
        vendor=min(vendors, default="cpu"),
        modules=site.modules,
        runtime=program,
        fallback=fallback,
        options=tuple(dict.fromkeys((*mode, *site.runtime_options, *flags))),
        binds=(*(bind.replace("{account}", account) for bind in binds if bind), *filter(apptainer.can_bind, outermost)),
        local_dir=site.local_dir,
        models=project.settings.models_dir,
    )


def _as_on_this_host(project: Project, image: Image, program: str) -> tuple[tuple[str, ...], Path | None]:
    """The mode that works here, and its runtime unless every node will find it. The nodes are taken to be alike."""
    if slurm.available() or program == "auto":
        with suppress(KilnError):
            found, mode = apptainer.working_mode(project, image)
            if program in ("auto", found.name, str(found)):
                return mode, None if str(found.parent) in os.defpath.split(":") else found
    return (), None
