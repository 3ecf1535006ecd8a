"""The commands `doctor` and `bench`."""

from __future__ import annotations

import re
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from torchkiln.cli.command import command
from torchkiln.errors import DeviceError, UsageError

if TYPE_CHECKING:
    from torchkiln.project import Project
    from torchkiln.results.measure import Subject

_SUBJECT_HELP = {
    "python": "Use this Python instead of an image.",
    "device": "auto, cpu, cuda, cuda:N, rocm or mps. One that is named must be there.",
    "timeout": "Seconds until a process that uses torch counts as hung (300).",
}


@command(**_SUBJECT_HELP)
def doctor(
    project: Project, image: str = "", python: str = "", device: str = "auto", timeout: str = "", json: bool = False
) -> int:
    """Say whether torch can use its device, and if not, why."""
    from torchkiln.cli import views
    from torchkiln.cli.terminal import show, show_json

    with _subject(project, image, python) as subject:
        diagnosis = subject.diagnose(_flags(device=device, timeout=timeout))
    if json:
        show_json(diagnosis.model_dump(mode="json"))
    else:
        show("\n".join(map(views.finding_text, diagnosis.findings)))
    return DeviceError.exit_code if diagnosis.errors else 0


@command(
    image="A SIF's path or a build's name; several, with commas, take turns.",
    gpu_ids="The GPUs to time, counted within the job: 0,1. The default is all.",
    threads="CPU threads.",
    processes="How many fresh processes to sample in; more give narrower intervals.",
    ranks="On the CPU, time an all-reduce between this many processes.",
    quick="Sample in one process only.",
    output="A file or folder for the result, instead of results/.",
    **_SUBJECT_HELP,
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
    json: bool = False,
    dry_run: bool = False,
) -> None:
    """Check and time a matmul, a backward pass and a training step, and keep the result."""
    from torchkiln.cli import views
    from torchkiln.cli.terminal import show, show_json
    from torchkiln.image.builds import find_image
    from torchkiln.results.measure import benchmark_in_turns
    from torchkiln.results.store import save_result

    _one_subject(image, python)
    names = [image] if (project.root / image).is_file() else re.findall(r"[^,]+", image)
    images = [find_image(project, name.strip()) for name in names]
    if len(images) > 1 and output and not (output.endswith("/") or (project.root / output).is_dir()):
        raise UsageError("several images give several results", "name a folder: --output FOLDER/")
    options = _flags(device=device, gpu_ids=gpu_ids, threads=threads, processes=processes, ranks=ranks, timeout=timeout)
    options += ["--quick"] * quick
    if dry_run:
        show(f"would time {image or python} and save to {output or project.label(project.settings.results_dir)}")
        return
    if len(images) > 1:
        results = benchmark_in_turns(project, images, options)
    else:
        with _subject(project, image, python) as subject:
            results = [subject.benchmark(options)]
    for result in results:
        if not json:
            views.show_result(result)
        project.reporter.note(f"saved {project.label(save_result(project, result, output))}")
    if json:
        dumps = [result.model_dump(mode="json") for result in results]
        show_json(dumps[0] if len(dumps) == 1 else dumps)
    if not all(result.correct for result in results):
        raise DeviceError("a result differs from its float64 reference", "do not train on this device")


def _flags(**values: str) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]


def _one_subject(image: str, python: str) -> None:
    if bool(image) == bool(python):
        raise UsageError("give either --image or --python", "as in: --image cpu, or --python python3")


def _subject(project: Project, image: str, python: str) -> AbstractContextManager[Subject]:
    from torchkiln.image.builds import find_image
    from torchkiln.results.measure import in_image, under_python

    _one_subject(image, python)
    return in_image(project, find_image(project, image)) if image else under_python(project, python)
