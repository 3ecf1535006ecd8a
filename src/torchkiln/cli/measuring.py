"""The commands `doctor`, `bench` and `compare`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from torchkiln.cli.command import command, one_of
from torchkiln.errors import DeviceError, UsageError

if TYPE_CHECKING:
    from torchkiln.project import Project
    from torchkiln.results.measure import Subject

_SUBJECT_HELP = {
    "python": "Use this Python instead of an image.",
    "device": "auto, cpu, cuda, cuda:N, rocm or mps. One that is named must be there.",
}


@command(**_SUBJECT_HELP)
def doctor(project: Project, image: str = "", python: str = "", device: str = "auto", json: bool = False) -> int:
    """Say whether torch can use its device, and if not, why."""
    from torchkiln.cli import views
    from torchkiln.cli.terminal import show, show_json

    with _subject(project, image, python) as subject:
        diagnosis = subject.diagnose(device)
    if json:
        show_json(diagnosis.model_dump(mode="json"))
    else:
        show("\n".join(map(views.finding_text, diagnosis.findings)))
    return DeviceError.exit_code if diagnosis.errors else 0


@command(
    image="A SIF's path or a build's name; several with commas.",
    gpu_ids="The GPUs to time, counted within the job: 0,1.",
    threads="CPU threads.",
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
    output: str = "",
    json: bool = False,
    dry_run: bool = False,
) -> None:
    """Check and time a matmul and a backward pass, and keep the result."""
    from torchkiln.cli import views
    from torchkiln.cli.terminal import show, show_json
    from torchkiln.results.store import save_result

    images = [image] if (project.root / image).is_file() else image.split(",")
    if len(images) > 1 and output and not (output.endswith("/") or (project.root / output).is_dir()):
        raise UsageError("several images give several results", "name a folder: --output FOLDER/")
    subjects = [_subject(project, each, python) for each in images]
    if dry_run:
        show(f"would time {image or python} and save to {output or project.label(project.settings.results_dir)}")
        return
    results = []
    for opening in subjects:
        with opening as subject:
            results.append(subject.benchmark([f"--device={device}", f"--gpu-ids={gpu_ids}", f"--threads={threads}"]))
        if not json:
            views.show_result(results[-1])
        project.reporter.note(f"saved {project.label(save_result(project, results[-1], output))}")
    if json:
        dumps = [result.model_dump(mode="json") for result in results]
        show_json(dumps[0] if len(dumps) == 1 else dumps)
    if not all(each.correct for result in results for each in result.measurements):
        raise DeviceError("a result differs from its float64 reference", "do not train on this device")


@command(
    "a",
    "b",
    a="A result's path, a build's name, or NAME~1 for the build before it.",
    b="The same; it is judged against A.",
    format="table, markdown or csv.",
)
def compare(project: Project, a: str, b: str, format: str = "table", json: bool = False) -> None:
    """Print two results side by side, with B's time over A's."""
    from torchkiln.cli import comparison
    from torchkiln.cli.terminal import show_json
    from torchkiln.results.compare import compare_results
    from torchkiln.results.store import find_result

    present = comparison.FORMATS[one_of("--format", format, tuple(comparison.FORMATS))]
    compared = compare_results(find_result(project, a), find_result(project, b), a, b)
    if json:
        show_json(compared.model_dump(mode="json"))
    else:
        present(compared)


def _subject(project: Project, image: str, python: str) -> AbstractContextManager[Subject]:
    from torchkiln.image.builds import find_image
    from torchkiln.results.measure import in_image, under_python

    if bool(image) == bool(python):
        raise UsageError("give either --image or --python", "as in: --image cpu, or --python python3")
    return in_image(project, find_image(project, image)) if image else under_python(project, python)
