"""Finding the image that a command is to run. Work that nobody watches never starts on one that is out of date."""

import os
import sys

from torchkiln.image.freshness import staleness
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import find_image, reference
from torchkiln.project.model import Project
from torchkiln.system.errors import StaleLock


def image_to_run(project: Project, argument: str, site: str | None = None) -> Image:
    """Open the image that --image names. `site` is the value of --site for a job, and None for a run on this host."""
    image = find_image(project, argument, site)
    if image.manifest and (reason := staleness(project, image)):
        message, rebuild = f"{project.label(image.path)} is out of date: {reason}", image.manifest.rebuild_command
        if "SLURM_JOB_ID" in os.environ and not (sys.stdin and sys.stdin.isatty()):
            as_it_is = f"--image {reference(image.manifest.name, image.kind)}~0"
            raise StaleLock(message, f"build it again: {rebuild}; or run it as it is, with {as_it_is}")
        project.reporter.warn(f"{message}; to build it again: {rebuild}")
    return image
