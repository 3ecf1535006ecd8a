"""Finding the image that a command is to run."""

from torchkiln.image.freshness import warn_if_stale
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import find_image
from torchkiln.project.model import Project


def image_to_run(project: Project, argument: str, site: str | None = None) -> Image:
    """Open the image that --image names. `site` is the value of --site for a job, and None for a run on this host."""
    image = find_image(project, argument, site)
    warn_if_stale(project, image)
    return image
