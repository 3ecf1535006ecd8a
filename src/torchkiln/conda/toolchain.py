"""Apptainer, micromamba and the compression libraries: pinned, and installed into the cache at first use."""

from pathlib import Path

from torchkiln.assets import TOOLCHAIN_LOCK
from torchkiln.cache import Bucket
from torchkiln.conda.lockfile import read_conda_lock
from torchkiln.files import fingerprint, remove_tree, sha256_file
from torchkiln.platforms import host_platform
from torchkiln.project import Project


def tool(project: Project, name: str, *, offline: bool = False) -> Path:
    return toolchain(project, f"bin/{name}", offline=offline) / "bin" / name


def toolchain(project: Project, needed: str = "lib/libdeflate.so.0", *, offline: bool = False) -> Path:
    """Return the toolchain's prefix. It is installed afresh if it lacks the file that is `needed`."""
    host_platform()
    prefix = toolchain_prefix(project)
    done = prefix / ".complete"
    if not (done.exists() and (prefix / needed).exists()):
        with project.cache.lock_path(prefix):
            if not (done.exists() and (prefix / needed).exists()):
                _install(project, prefix, offline)
                done.touch()
    return prefix


def toolchain_prefix(project: Project) -> Path:
    home = project.cache.path(Bucket.TOOLCHAIN)
    # The programs have their own path written into them, so a moved cache gets a new copy.
    return home / fingerprint([sha256_file(TOOLCHAIN_LOCK), str(home.resolve())])[:12]


def _install(project: Project, prefix: Path, offline: bool) -> None:
    from torchkiln.conda.install import conda_artifact, install_conda, limit_threads  # slow to import
    from torchkiln.net.downloads import fetch

    limit_threads(project.jobs)
    packages = read_conda_lock(TOOLCHAIN_LOCK)
    artifacts = [conda_artifact(project, package) for package in packages]
    archives = fetch(project.http, project.cache, artifacts, "Downloading the toolchain", offline=offline)
    remove_tree(prefix)
    with project.cache.scratch() as work, project.reporter.stage("Installing the toolchain"):
        install_conda(packages, archives, prefix, prefix, work)
