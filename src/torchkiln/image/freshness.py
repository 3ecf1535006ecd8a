"""Warning when the image that is about to run is older than the project's spec or lock."""

from dataclasses import replace

from torchkiln.image.manifest import Manifest
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import current_path
from torchkiln.project.memo import memoize_on_disk
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest
from torchkiln.system.errors import KilnError
from torchkiln.system.reporter import Reporter


def warn_if_stale(project: Project, image: Image) -> None:
    """Only a build that is used by its short name is meant to follow the spec."""
    manifest = image.manifest
    if not manifest or image.path != current_path(project, manifest.name, manifest.kind):
        return
    if manifest.project and manifest.project.included:
        live = manifest.rebuild_command.removesuffix(" --include-project")
        project.reporter.note(
            f"{project.label(image.path)} has its own copy of the code; to use the working copy: {live}"
        )
    settings = project.settings
    question = [str(project.cwd), str(settings.envs_dir), manifest.id, [entry.text for entry in settings.conda]]
    if reason := memoize_on_disk(project, question, lambda: _reason(project, manifest), watch=project.root):
        rebuild = manifest.rebuild_command
        project.reporter.warn(f"{project.label(image.path)} is out of date: {reason}; to build it again: {rebuild}")


def _reason(project: Project, manifest: Manifest) -> str:
    from torchkiln.image.project.install import packages_to_install  # slow to import
    from torchkiln.lock import plan, store

    folder = project.settings.envs_dir / manifest.name
    if folder not in (each.parent for each in project.settings.envs_dir.glob("*/lock.json")):
        return ""
    try:
        lock = store.read_lock(folder, project.label(folder))
        # Settings that were given for one build only must not count as a change.
        settings = replace(project.settings, glibc=lock.record.glibc, nvcc=lock.record.nvcc, source="auto")
        quiet = replace(project, settings=settings, reporter=Reporter())
        planned = plan.plan_lock(quiet, LockRequest(name=manifest.name))
        own = packages_to_install(quiet, planned.spec, lock)
    except KilnError as error:
        return error.message
    if planned.stale_reason:
        return planned.stale_reason
    # A new dependency changes the metadata of the project's own package too, so the lock is the first to be named.
    if manifest.packages != lock.versions or manifest.spec not in (None, lock.record.inputs):
        return f"{lock.label} has changed since it was built"
    if own != (manifest.project.packages if manifest.project else ()):
        return "the name, the version, the scripts or the layout of the project's own package has changed"
    return ""
