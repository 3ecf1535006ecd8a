"""Building a lock into a kept image or plain environment."""

import os
import platform
from pathlib import Path

from packaging.version import Version

from torchkiln import __version__
from torchkiln.conda.toolchain import tool
from torchkiln.errors import InputError
from torchkiln.files import remove_tree, replacing, write_atomic
from torchkiln.image import assemble, base, contents
from torchkiln.image.base_root import adapt_base, check_base, unpack_base
from torchkiln.image.builds import Image
from torchkiln.image.manifest import MANIFEST_FILE, PREFIX, SHARE, Manifest
from torchkiln.image.pack import pack_sif
from torchkiln.image.plan import BuildPlan
from torchkiln.image.source_builds import require_gpu_compiler
from torchkiln.image.staging import Staging
from torchkiln.project import Project, require_supported_host


def build_image(project: Project, plan: BuildPlan, *, offline: bool) -> Image:
    require_supported_host()
    require_gpu_compiler(plan.lock)
    with project.exclusive(plan.path), project.scratch() as work:
        if built := plan.finished():  # by the process that we waited for
            return built
        make = {"sif": _build_sif, "docker": _build_for_docker, "env": _build_environment}[plan.kind]
        return Image(plan.path, make(project, plan, work, offline))


def _assemble_root(project: Project, plan: BuildPlan, work: Path, offline: bool) -> tuple[Staging, Manifest]:
    """Fill `work/root` with a base and the environment."""
    root = work / "root"
    if plan.base:
        unpack_base(project, plan.base, root, offline=offline)
        check_base(project, root, plan.base.label, plan.lock)
    packages = () if plan.base else base.base_packages(compiler=plan.compiler)
    downloads = assemble.download(project, plan.lock, packages, offline=offline)
    staging = Staging(root / PREFIX.relative_to("/"), PREFIX, plan.python_series, work)
    manifest = _install(project, plan, staging, downloads, offline)
    if plan.base:
        adapt_base(root)
    else:
        base.arrange_system(root, compiler=plan.compiler)
    return staging, manifest


def _build_for_docker(project: Project, plan: BuildPlan, work: Path, offline: bool) -> Manifest:
    from torchkiln.image.docker_layers import load_into_docker

    staging, manifest = _assemble_root(project, plan, work, offline)
    load_into_docker(project, work / "root", staging, manifest)
    write_atomic(plan.path, manifest.to_json())
    return manifest


def _build_sif(project: Project, plan: BuildPlan, work: Path, offline: bool) -> Manifest:
    mksquashfs = tool(project, "mksquashfs", offline=offline)
    _, manifest = _assemble_root(project, plan, work, offline)
    for leftover in plan.path.parent.glob(f".{plan.path.name}.*.part"):
        leftover.unlink()
    with replacing(plan.path) as draft:
        pack_sif(project, mksquashfs, work / "root", manifest, draft)
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.chmod(0o555)
    return manifest


def _build_environment(project: Project, plan: BuildPlan, work: Path, offline: bool) -> Manifest:
    host, needed = platform.libc_ver()[1], plan.lock.record.glibc
    if host and Version(host) < Version(needed):
        message = f"a plain environment uses this host's glibc {host}, and the lock is for {needed}"
        raise InputError(message, "lock for older systems: TORCHKILN_GLIBC=2.17")
    downloads = assemble.download(project, plan.lock, (), offline=offline)
    # Its path is written into its files, so it is built in place. The manifest comes last and marks it whole.
    remove_tree(plan.path)
    try:
        return _install(project, plan, Staging(plan.path, plan.path, plan.python_series, work), downloads, offline)
    except BaseException:
        remove_tree(plan.path)
        raise


def _install(
    project: Project, plan: BuildPlan, staging: Staging, downloads: assemble.Downloads, offline: bool
) -> Manifest:
    lock = plan.lock
    assemble.install(project, staging, lock, downloads, offline=offline)
    manifest = Manifest(
        name=plan.name,
        id=plan.id,
        kind=plan.kind,
        flavor=lock.record.flavor,
        variant=lock.record.variant,
        source=lock.record.source,
        python=lock.record.python,
        torch=contents.installed_torch(staging, lock),
        compress=plan.compress,
        compiler=plan.compiler,
        base=plan.base.label if plan.base else None,
        torchkiln=__version__,
        imports=contents.requested_modules(staging, lock),
        packages=dict(sorted(lock.versions.items())),
    )
    write_atomic(staging.folder / SHARE / MANIFEST_FILE, manifest.to_json())
    return manifest
