"""Finding the image that a command is to run, and describing its container."""

from torchkiln.image.freshness import warn_if_stale
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import find_image
from torchkiln.project.model import Project
from torchkiln.project.sites import find_site
from torchkiln.runtime.container import ContainerSpec, container_spec


def image_to_run(project: Project, argument: str, site: str | None = None) -> Image:
    """`site` is the value of --site if the image is to run in a job, and None if it is to run here."""
    image = find_image(project, argument, site)
    warn_if_stale(project, image)
    return image


def find_container(project: Project, image: str, site: str = "") -> ContainerSpec:
    """Describe the container for the values of --image and --site."""
    return container_spec(project, find_site(project, site), image_to_run(project, image, site or None))
