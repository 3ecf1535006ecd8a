"""The commands `inspect`, `run` and `fit`."""

from __future__ import annotations

import shlex
from contextlib import ExitStack
from typing import TYPE_CHECKING

from torchkiln.cli.command import as_flags, command, passthrough_args
from torchkiln.errors import InputError, UsageError

if TYPE_CHECKING:
    from torchkiln.image.store import Image
    from torchkiln.project import Project


@command("image", packages="List every package.", sbom="Print its bill of materials, as CycloneDX JSON.")
def inspect(project: Project, image: str, packages: bool = False, sbom: bool = False, json: bool = False) -> None:
    """Show what an image holds, without running it."""
    from torchkiln.cli.terminal import show_json
    from torchkiln.cli.views import listings
    from torchkiln.image.store import find_image

    found = find_image(project, image)
    if not found.manifest:
        message = f"{project.label(found.path)} has no torchkiln manifest, or is cut short"
        raise InputError(message, "`apptainer inspect` reads other images")
    if sbom:
        from torchkiln.image.sbom import SBOM_FILE

        print(found.read_record(SBOM_FILE).decode(), end="")
    elif json:
        show_json(found.manifest.model_dump(mode="json") | {"path": project.label(found.path), "bytes": found.size})
    else:
        listings.show_manifest(project.label(found.path), found.size, found.manifest, packages=packages)


@command()
def run(project: Project, image: str = "", monitor: bool = False, dry_run: bool = False) -> int:
    """Run a command in an image, with its GPU flag: run --image X -- CMD..."""
    from torchkiln.cli.terminal import show
    from torchkiln.runtime.apptainer import launcher

    words = passthrough_args()
    if image and not words:
        raise UsageError("there is no command to run", "put it after two dashes: run --image cpu -- python train.py")
    with launcher(project, named_image(project, image)) as found, ExitStack() as stack:
        if dry_run:
            show(shlex.join(found.command_line(words)))
            return 0
        if monitor:
            from torchkiln.cluster.monitor import monitoring

            stack.enter_context(monitoring(project))
        return found.run_attached(words)


@command(
    "target",
    target="module:function. It takes a batch size or a token budget, and does one step.",
    device="auto, cpu, cuda or cuda:N.",
    start="The first size to try (1).",
    max="The largest size to try.",
    margin="How many percent to stay below the largest size (10).",
    memory="Use no more than this, as in 16G. On a CPU the default is the job's memory, or half of what is free.",
)
def fit(
    project: Project,
    target: str,
    image: str = "",
    device: str = "",
    start: str = "",
    max: str = "",
    margin: str = "",
    memory: str = "",
    json: bool = False,
) -> None:
    """Find the largest batch that a step of yours runs without running out of memory, on this device."""
    from rich import filesize

    from torchkiln.cli.terminal import show, show_json
    from torchkiln.results.measure import in_image

    with in_image(project, named_image(project, image)) as subject:
        found = subject.fit(target, as_flags(device=device, start=start, max=max, margin=margin, memory=memory))
    if json:
        show_json(found.model_dump(mode="json"))
        return
    within = f" within {filesize.decimal(found.memory)}" if found.memory else ""
    show(f"use {found.recommended}, which is {found.margin_percent:g}% below the largest size that ran")
    show(f"largest: {found.largest} on {found.device.id} ({found.device.name}){within}")
    if found.limited_by == "max":
        project.reporter.warn("memory never ran out; raise --max, or check that the step uses its size")


def named_image(project: Project, argument: str) -> Image:
    from torchkiln.image.store import find_image

    if not argument:
        raise UsageError("which image?", "add --image, with a path or a build's name such as cpu")
    return find_image(project, argument)
