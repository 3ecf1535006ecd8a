"""Bringing an image up to date before a job is queued with it."""

from torchkiln.image.freshness import staleness
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import find_image, reference
from torchkiln.project.model import Project
from torchkiln.project.request import AllocationRequest, BuildRequest, LockRequest
from torchkiln.system.errors import DeviceError


def image_for_a_job(project: Project, argument: str, request: AllocationRequest, *, dry_run: bool) -> Image:
    """Open the image that --image names, having built it again if it is older than its spec or its lock."""
    image = find_image(project, argument, request.site)
    if not (manifest := image.manifest) or not (reason := staleness(project, image)):
        return image
    from torchkiln.workflows.build import check_plans, plan_builds, run_builds  # slow to import

    as_it_is = f"--image {reference(manifest.name, image.kind)}~0"
    project.reporter.note(
        f"{project.label(image.path)} is out of date: {reason}; so it {'would be' if dry_run else 'is'} built first "
        f"({as_it_is} takes it as it is)"
    )
    if dry_run:
        return image
    same_options = BuildRequest(
        lock=LockRequest(flavor=manifest.flavor, name=manifest.name, platform=manifest.platform, site=request.site),
        format=manifest.kind,
        compress=manifest.compress or "",
        include_project=bool(manifest.project and manifest.project.included),
        no_check=request.no_check,
    )
    builds = plan_builds(project, same_options, "torchkiln")
    check_plans(builds)
    [result] = run_builds(builds)
    if result.check.status == "failed":
        message = f"the new {manifest.name} image failed its check, so no job was submitted"
        raise DeviceError(message, f"`{manifest.rebuild_command}` shows the findings, and {as_it_is} takes the old one")
    return result.image
