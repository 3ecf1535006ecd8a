"""Building a lock into a kept image or plain environment."""

import platform
from pathlib import Path

from packaging.version import Version

from torchkiln.cache import Bucket
from torchkiln.conda.install import limit_threads
from torchkiln.errors import InputError
from torchkiln.files import overwrite, remove_tree, scratch, write_atomic
from torchkiln.image import assemble
from torchkiln.image.base import builtin
from torchkiln.image.base.root import adapt_base, check_base, unpack_base
from torchkiln.image.build_sif import build_sif
from torchkiln.image.formats import linker_cache
from torchkiln.image.manifest import Manifest
from torchkiln.image.packages import contents
from torchkiln.image.packages.source_builds import require_gpu_compiler
from torchkiln.image.packages.staging import Staging
from torchkiln.image.plan import BuildPlan
from torchkiln.image.store import Image
from torchkiln.platforms import host_platform
from torchkiln.project import Project


def build_image(project: Project, plan: BuildPlan, *, offline: bool) -> Image:
    host_platform()
    require_gpu_compiler(plan.lock)
    limit_threads(project.jobs)
    with project.cache.lock_path(plan.path), project.cache.scratch() as work:
        if built := plan.finished():  # by the process that we waited for
            return built
        make = {"sif": _build_sif, "docker": _build_for_docker, "env": _build_environment}[plan.kind]
        return Image(plan.path, make(project, plan, work.resolve(), offline))


def _build_sif(project: Project, plan: BuildPlan, work: Path, offline: bool) -> Manifest:
    with scratch(plan.path.parent) as beside:
        manifest = build_sif(project, plan, work, project.cache.path(Bucket.LAYERS), beside / "draft", offline=offline)
        (beside / "draft").chmod(0o555)
        (beside / "draft").replace(plan.path)
    return manifest


def _build_for_docker(project: Project, plan: BuildPlan, work: Path, offline: bool) -> Manifest:
    from torchkiln.image.outputs.docker import load_into_docker

    staging = Staging.for_image(work, plan.python_series)
    root = staging.root
    if plan.base:
        unpack_base(project, plan.base, root, offline=offline)
        check_base(project, root, plan.base.label, plan.lock)
    manifest = _install(project, plan, staging, offline)
    if plan.base:
        adapt_base(root)
    else:
        builtin.arrange_system(root, compiler=plan.compiler)
        libraries = linker_cache.linker_cache(lambda folder: (path.name for path in (root / folder).iterdir()))
        overwrite(root / linker_cache.CACHE_FILE, libraries)
    load_into_docker(project, root, staging, manifest)
    write_atomic(plan.path, manifest.to_json())
    return manifest


def _build_environment(project: Project, plan: BuildPlan, work: Path, offline: bool) -> Manifest:
    host, needed = platform.libc_ver()[1], plan.lock.record.glibc
    if host and Version(host) < Version(needed):
        message = f"a plain environment uses this host's glibc {host}, and the lock is for {needed}"
        raise InputError(message, "lock for older systems: TORCHKILN_GLIBC=2.17")
    # Its path is written into its files, so it is built in place. The manifest comes last and marks it whole.
    remove_tree(plan.path)
    try:
        return _install(project, plan, Staging(plan.path, plan.path, plan.python_series, work), offline)
    except BaseException:
        remove_tree(plan.path)
        raise


def _install(project: Project, plan: BuildPlan, staging: Staging, offline: bool) -> Manifest:
    assemble.install(project, plan, staging, offline=offline)
    assemble.finish(project, staging)
    manifest = plan.manifest(contents.of_folder(staging))
    assemble.add_records(staging.folder, plan, manifest)
    return manifest
