"""Finding out whether an image is older than the project's spec or lock."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchkiln.image.manifest import Manifest
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import OUTPUTS, current_path
from torchkiln.project.memo import memoize_on_disk
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest
from torchkiln.system.errors import KilnError
from torchkiln.system.files import checksum_line, sha256, sha256_file, write_atomic
from torchkiln.system.reporter import Reporter

_OUT_OF_DATE = b"out of date\n"
_NO_SOURCES = checksum_line(sha256([]), os.devnull)


def staleness(project: Project, image: Image) -> str:
    """Return why an image is out of date, or nothing. Only a build that is used by its short name follows the spec."""
    manifest = image.manifest
    if not manifest or image.path != current_path(project, manifest.name, manifest.kind):
        return ""
    if manifest.project and manifest.project.included:
        live = manifest.rebuild_command.removesuffix(" --include-project")
        project.reporter.note(
            f"{project.label(image.path)} has its own copy of the code; to use the working copy: {live}"
        )
    settings = project.settings
    question = [
        "sources",
        str(project.cwd),
        str(settings.envs_dir),
        manifest.id,
        [entry.text for entry in settings.conda],
    ]
    reason, sources = memoize_on_disk(project, question, lambda: _judge(project, manifest), watch=project.root)
    if (checksums := checksums_path(image)).exists():
        lines = b"".join(checksum_line(sha256_file(Path(path)), path) for path in sources)
        with suppress(OSError):  # the project may be read-only here
            if checksums.read_bytes() != (text := _OUT_OF_DATE if reason else lines or _NO_SOURCES):
                write_atomic(checksums, text)
    return reason


def checksums_path(image: Image) -> Path:
    """Return the file by which wrappers and kernels see, with no torchkiln, that the spec and the lock are unchanged.

    Once it exists, `staleness` keeps it true.
    """
    return image.path.with_name(f".{image.path.name}.sha256")


def keep_checksums(project: Project, image: Image) -> Path | None:
    """Start that file for an image that follows the spec, and return its path."""
    if not image.manifest or image.path != current_path(project, image.manifest.name, image.kind):
        return None
    if not checksums_path(image).exists():
        write_atomic(checksums_path(image), _OUT_OF_DATE)
    staleness(project, image)
    return checksums_path(image)


def _judge(project: Project, manifest: Manifest) -> tuple[str, list[str]]:
    """Return why the image is out of date, or else the files of the spec and the lock that it agrees with."""
    from torchkiln.image.project.install import packages_to_install  # slow to import
    from torchkiln.lock import plan, store

    folder = project.settings.envs_dir / manifest.name
    if folder not in (each.parent for each in project.settings.envs_dir.glob("*/lock.json")):
        return "", []
    try:
        lock = store.read_lock(folder, project.label(folder))
        # Settings that were given for one build only must not count as a change.
        settings = replace(project.settings, glibc=lock.record.glibc, nvcc=lock.record.nvcc, source="auto")
        quiet = replace(project, settings=settings, reporter=Reporter())
        planned = plan.plan_lock(quiet, LockRequest(name=manifest.name))
        own = packages_to_install(quiet, planned.spec, lock)
    except KilnError as error:
        return error.message, []
    if planned.stale_reason:
        return planned.stale_reason, []
    # A new dependency changes the metadata of the project's own package too, so the lock is the first to be named.
    lacks_its_base = lock.record.base and OUTPUTS[manifest.kind].has_base and not manifest.base
    if manifest.packages != lock.versions or manifest.spec not in (None, lock.record.inputs) or lacks_its_base:
        return f"{lock.label} has changed since it was built", []
    if own != (manifest.project.packages if manifest.project else ()):
        return "the name, the version, the scripts or the layout of the project's own package has changed", []
    return "", [
        str(path)
        for path in (*(planned.spec.files if planned.spec else ()), *sorted(folder.iterdir()))
        if path.is_file()
    ]
