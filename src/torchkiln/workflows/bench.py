"""Running the doctor and the benchmark, here or as a job."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from torchkiln.cluster.resources import parse_resources
from torchkiln.cluster.script import JobPlan, Work
from torchkiln.image.manifest import BENCH_ACROSS_NODES
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import build_names, default_image
from torchkiln.project.model import Project
from torchkiln.project.request import BenchRequest, DoctorRequest, as_flags, checked
from torchkiln.project.sites import find_site
from torchkiln.results.measure import benchmark_in_turns, in_image, under_python
from torchkiln.results.model import Result
from torchkiln.results.store import mark_results_folder, output_folder
from torchkiln.runtime.describe import describe_run
from torchkiln.system.errors import InputError, UsageError
from torchkiln.workflows.images import image_to_run
from torchkiln.workflows.jobs import plan_job
from torchkiln.workflows.rebuild import image_for_a_job

R = TypeVar("R", bound=DoctorRequest)

_SECONDS_PER_IMAGE = 600
_FUNCTION = r"[\w./-]+:[\w.]+"
_GPU_OPTIONS = {"--device": "auto|cpu|(cuda|rocm)(:[0-9]+)?", "--gpu-ids": "[0-9]+(, ?[0-9]+)*"}


def find_images(project: Project, request: BenchRequest, *, for_a_job: bool, dry_run: bool) -> list[Image]:
    request = with_one_target(project, request)
    names = [request.image] if (project.cwd / request.image).is_file() else request.image.split(",")
    images = [
        image_for_a_job(project, name, request.allocation, dry_run=dry_run)
        if for_a_job
        else image_to_run(project, name)
        for name in map(str.strip, filter(None, names))
    ]
    if len(images) > 1 and not output_folder(project, request.output):
        raise UsageError("several images give several results", "name a folder: --output FOLDER/")
    return images


def benchmark(project: Project, request: BenchRequest, images: Sequence[Image]) -> list[Result]:
    specs = [describe_run(project, find_site(project), image) for image in images]
    our_bench = any(_lacks_steps(request, image) for image in images)
    if len(specs) > 1:
        return benchmark_in_turns(project, specs, _options(request), our_bench=our_bench)
    with in_image(project, specs[0], our_bench=our_bench) if specs else under_python(project, request.python) as target:
        return [target.benchmark(_options(request))]


def plan_benchmark_job(project: Project, request: BenchRequest, images: Sequence[Image], *, dry_run: bool) -> JobPlan:
    if not (images and all(image.manifest for image in images)):
        raise UsageError("a job can time only images that torchkiln built", "give --image with a build's name")
    for image in (image for image in images if _lacks_steps(request, image)):
        raise InputError(
            f"{project.label(image.path)} is from before --step", "build it again, or time it under `shell`"
        )
    output, resources = request.output, parse_resources(request.allocation, request.nodes)
    for image in images:
        if resources.nodes > 1 and image.manifest and image.manifest.bench < BENCH_ACROSS_NODES:
            raise InputError(f"{project.label(image.path)} is from before --nodes", image.manifest.rebuild_command)
    resources = replace(resources, seconds=resources.seconds or _SECONDS_PER_IMAGE * len(images))
    options = (*_options(request), f"--output={output or f'{project.settings.results_dir}/'}")
    plan = plan_job(project, request.allocation, images, resources, Work(kind="bench"), options, name="bench")
    _check_options(_options(request), plan.allocation.gpus)
    folder = output_folder(project, output) or (project.cwd / output).parent
    if not (dry_run or output):
        mark_results_folder(project)
    elif not dry_run:
        folder.mkdir(parents=True, exist_ok=True)
    outside = output and not folder.resolve().is_relative_to(project.root)
    return replace(plan, spec=plan.spec.with_mount(folder.resolve())) if outside else plan


def _options(request: BenchRequest) -> list[str]:
    names = ("device", "gpu_ids", "threads", "processes", "ranks", "timeout")
    flags = as_flags(**{name: getattr(request, name) for name in names}) + (["--quick"] if request.quick else [])
    advice = "write it as module:function, as in train:step"
    return [*flags, *(f"--step={checked('--step', each, _FUNCTION, advice)}" for each in request.step)]


def _lacks_steps(request: BenchRequest, image: Image) -> bool:
    """Return whether --step is asked of an older image, whose benchmark does not know it."""
    return bool(request.step and image.manifest and "project" in image.manifest.absent_fields)


def _check_options(options: Sequence[str], gpus: int) -> None:
    """Refuse now what torchkiln-bench would refuse only after the wait in the queue."""
    for flag, _, value in (option.partition("=") for option in options if not option.startswith("--step")):
        checked(flag, value.lower(), _GPU_OPTIONS.get(flag, "([1-9][0-9]*)?"), "see `torchkiln bench --help`")
        last = max(map(int, re.findall("[0-9]+", value)), default=-1)
        if flag in _GPU_OPTIONS and last >= gpus:
            hint = f"ids count from 0 within the job: ask for --gpus {last + 1}"
            raise InputError(f"{flag} names GPU {last}, and the job holds {gpus}", hint)


def with_one_target(project: Project, request: R) -> R:
    image = request.image.strip(",") or ("" if request.python else default_image(project))
    if bool(image) == bool(request.python):
        name = next(iter(build_names(project)), "cpu")
        raise UsageError("give either --image or --python", f"as in: --image {name}, or --python python3")
    return replace(request, image=image)
