"""The commands `doctor` and `bench`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchkiln.cli.command import as_flags, command
from torchkiln.cli.commands.submit import JOB_HELP, submit_job
from torchkiln.errors import DeviceError, InputError, UsageError

if TYPE_CHECKING:
    from torchkiln.cluster.allocation import ResourceRequest
    from torchkiln.cluster.job_plan import JobPlan
    from torchkiln.image.store import Image
    from torchkiln.project import Project
    from torchkiln.results.model import Diagnosis

_SECONDS_PER_IMAGE = 600
_FORMS = {"--device": "auto|cpu|(cuda|rocm)(:[0-9]+)?", "--gpu-ids": "[0-9]+(, ?[0-9]+)*"}
_SUBJECT_HELP = {
    "python": "Use this Python instead of an image.",
    "device": "auto, cpu, cuda, cuda:N, rocm or mps. One that is named must be there.",
    "timeout": "Seconds until a process that uses torch counts as hung (300).",
}


@command(**_SUBJECT_HELP)
def doctor(
    project: Project,
    image: str = "",
    python: str = "",
    device: str = "auto",
    site: str = "",
    timeout: str = "",
    json: bool = False,
) -> int:
    """Say whether torch can use its device, and if not, why."""
    from torchkiln.cli.terminal import show, show_json
    from torchkiln.cli.views import listings
    from torchkiln.image.store import find_image
    from torchkiln.results.measure import in_image, under_python

    _one_subject(image, python)
    found = find_image(project, image) if image else None
    with in_image(project, found, with_smi=True) if found else under_python(project, python) as subject:
        diagnosis = subject.diagnose(as_flags(device=device, timeout=timeout))
    if site:
        diagnosis = _at_site(project, site, found, diagnosis)
    if json:
        show_json(diagnosis.model_dump(mode="json"))
    else:
        show("\n".join(map(listings.finding_text, diagnosis.findings)))
    return DeviceError.exit_code if diagnosis.errors else 0


@command(
    image="A SIF's path or a build's name; several, with commas, take turns.",
    gpu_ids="The GPUs to time, counted within the job: 0,1. The default is all.",
    threads="CPU threads.",
    processes="How many fresh processes to sample in; more give narrower intervals.",
    ranks="On the CPU, time an all-reduce between this many processes.",
    quick="Sample in one process only.",
    output="A file or folder for the result, instead of results/.",
    site="Submit the benchmark as a job on this site, instead of running it here.",
    **_SUBJECT_HELP,
    **JOB_HELP,
)
def bench(
    project: Project,
    image: str = "",
    python: str = "",
    device: str = "auto",
    gpu_ids: str = "",
    threads: str = "",
    processes: str = "",
    ranks: str = "",
    quick: bool = False,
    timeout: str = "",
    output: str = "",
    site: str = "",
    gpus: str = "",
    gpu_type: str = "",
    time: str = "",
    mem: str = "",
    cpus: str = "",
    account: str = "",
    partition: str = "",
    sbatch: Sequence[str] = (),
    no_check: bool = False,
    script_only: bool = False,
    wait: bool = False,
    json: bool = False,
    dry_run: bool = False,
) -> int:
    """Check and time a matmul, a backward pass and a training step, and keep the result."""
    from torchkiln.cli.terminal import show, show_json
    from torchkiln.cli.views import listings
    from torchkiln.image.store import find_image
    from torchkiln.results.measure import benchmark_in_turns, in_image, under_python
    from torchkiln.results.store import output_folder, save_result

    _one_subject(image.strip(","), python)
    names = [image] if (project.root / image).is_file() else list(filter(None, image.split(",")))
    images = [find_image(project, name.strip()) for name in names]
    if len(images) > 1 and not output_folder(project, output):
        raise UsageError("several images give several results", "name a folder: --output FOLDER/")
    options = as_flags(
        device=device, gpu_ids=gpu_ids, threads=threads, processes=processes, ranks=ranks, timeout=timeout
    )
    options += ["--quick"] * quick
    needs = {"gpus": gpus, "gpu_type": gpu_type, "time": time, "mem": mem, "cpus": cpus, "account": account}
    if site:
        from torchkiln.cli.resources import parse_resources

        resources = parse_resources(**needs, partition=partition, sbatch=sbatch, after=())
        plan = _plan_job(project, site, images, resources, options, output, check=not no_check, dry_run=dry_run)
        return submit_job(project, plan, script_only=script_only, wait=wait, json=json, dry_run=dry_run)
    if any((*needs.values(), partition, sbatch, script_only, wait)):
        raise UsageError("those options are for a job", "add --site, as in --site generic")
    if dry_run:
        show(f"would time {image or python} and save to {output or project.label(project.settings.results_dir)}")
        return 0
    if len(images) > 1:
        results = benchmark_in_turns(project, images, options)
    else:
        with in_image(project, images[0]) if images else under_python(project, python) as subject:
            results = [subject.benchmark(options)]
    for result in results:
        if not json:
            listings.show_result(result)
        project.reporter.note(f"saved {project.label(save_result(project, result, output))}")
    if json:
        dumps = [result.model_dump(mode="json") for result in results]
        show_json(dumps[0] if len(dumps) == 1 else dumps)
    if not all(result.correct for result in results):
        raise DeviceError("a result differs from its float64 reference", "do not train on this device")
    return 0


def _plan_job(
    project: Project,
    site: str,
    images: Sequence[Image],
    resources: ResourceRequest,
    options: Sequence[str],
    output: str,
    *,
    check: bool,
    dry_run: bool,
) -> JobPlan:
    from dataclasses import replace

    from torchkiln.cluster.job_plan import plan_job
    from torchkiln.cluster.script import Work
    from torchkiln.results.store import mark_results_folder, output_folder
    from torchkiln.sites import find_site

    if not (images and all(image.manifest for image in images)):
        raise UsageError("a job can time only images that torchkiln built", "give --image with a build's name")
    folder = output_folder(project, output) or (project.root / output).parent
    outside = (folder,) if output and not folder.is_relative_to(project.root) else ()
    work = Work("bench", (*options, f"--output={output or f'{project.settings.results_dir}/'}"), folders=outside)
    resources = replace(resources, seconds=resources.seconds or _SECONDS_PER_IMAGE * len(images))
    plan = plan_job(project, find_site(project, site), images, resources, work, "bench", check=check)
    _refuse_before_queueing(options, plan.allocation.gpus)
    if not (dry_run or output):
        mark_results_folder(project)
    elif not dry_run:
        folder.mkdir(parents=True, exist_ok=True)
    return plan


def _refuse_before_queueing(options: Sequence[str], gpus: int) -> None:
    """What torchkiln-bench would refuse only after the wait."""
    from torchkiln.cli.resources import checked

    for flag, _, value in (option.partition("=") for option in options):
        checked(flag, value.lower(), _FORMS.get(flag, "([1-9][0-9]*)?"), "see `torchkiln bench --help`")
        last = max(map(int, re.findall("[0-9]+", value)), default=-1)
        if flag in _FORMS and last >= gpus:
            hint = f"ids count from 0 within the job: ask for --gpus {last + 1}"
            raise InputError(f"{flag} names GPU {last}, and the job holds {gpus}", hint)


def _at_site(project: Project, site: str, image: Image | None, diagnosis: Diagnosis) -> Diagnosis:
    """With what stands against this torch on the site's nodes, which this host cannot show."""
    from torchkiln.cli.site_checks import find_placement
    from torchkiln.cluster.compatibility import torch_problems
    from torchkiln.cluster.job_plan import image_problems
    from torchkiln.results.model import Finding

    place, torch = find_placement(project, site, ""), diagnosis.facts.torch
    if image and image.manifest:
        problems = list(image_problems(place, image))
    else:
        problems = list(torch_problems(place, torch.variant, torch.release)) if torch else []
    findings = [Finding(id="site-mismatch", level="error", message=each.message, fix=each.fix) for each in problems]
    return diagnosis.model_copy(update={"findings": (*findings, *diagnosis.findings)})


def _one_subject(image: str, python: str) -> None:
    if bool(image) == bool(python):
        raise UsageError("give either --image or --python", "as in: --image cpu, or --python python3")
