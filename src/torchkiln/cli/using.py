"""The commands `inspect` and `run`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from torchkiln.cli.command import command, trailing_words
from torchkiln.errors import InputError, UsageError

if TYPE_CHECKING:
    from torchkiln.project import Project


@command("image", packages="List every package.")
def inspect(project: Project, image: str, packages: bool = False, json: bool = False) -> None:
    """Show what an image holds, without running it."""
    from torchkiln.cli import views
    from torchkiln.cli.terminal import show_json
    from torchkiln.image.builds import find_image

    found = find_image(project, image)
    if not found.manifest:
        message = f"{project.label(found.path)} has no torchkiln manifest, or is cut short"
        raise InputError(message, "`apptainer inspect` reads other images")
    if json:
        show_json(found.manifest.model_dump(mode="json") | {"path": project.label(found.path), "bytes": found.size})
    else:
        views.show_manifest(project.label(found.path), found.size, found.manifest, packages=packages)


@command()
def run(project: Project, image: str = "", dry_run: bool = False) -> int:
    """Run a command in an image, with its GPU flag: run --image X -- CMD..."""
    from torchkiln.cli.terminal import show
    from torchkiln.image.builds import find_image
    from torchkiln.image.runtime import launcher

    if not image:
        raise UsageError("which image?", "add --image, with a path or a build's name such as cpu")
    if not (words := trailing_words()):
        raise UsageError("there is no command to run", "put it after two dashes: run --image cpu -- python train.py")
    with launcher(project, find_image(project, image)) as found:
        if dry_run:
            show(shlex.join(found.command_line(words)))
            return 0
        return found.hand_over(words)
