"""Apptainer, mksquashfs and micromamba: pinned, and installed into the cache at first use."""

from pathlib import Path

from torchkiln.assets import CONTAINERS
from torchkiln.conda.install import conda_artifact, install_conda
from torchkiln.conda.lockfile import read_conda_lock
from torchkiln.files import fingerprint, remove_tree, sha256_file
from torchkiln.net.downloads import fetch
from torchkiln.project import Project, require_supported_host

LOCK = CONTAINERS / "toolchain" / "conda-lock.yml"


def tool(project: Project, name: str, *, offline: bool = False) -> Path:
    require_supported_host()
    home = project.settings.cache / "toolchain"
    # The programs have their own path written into them, so a moved cache gets a new copy.
    prefix = home / fingerprint([sha256_file(LOCK), str(home.resolve())])[:12]
    program, done = prefix / "bin" / name, prefix / ".complete"
    if not (done.exists() and program.exists()):
        with project.exclusive(prefix):
            if not (done.exists() and program.exists()):
                _install(project, prefix, offline)
                done.touch()
    return program


def _install(project: Project, prefix: Path, offline: bool) -> None:
    packages = read_conda_lock(LOCK)
    artifacts = [conda_artifact(project, package) for package in packages]
    paths = fetch(project, artifacts, "Downloading the toolchain", offline=offline)
    remove_tree(prefix)
    total = sum(path.stat().st_size for path in paths)
    with project.scratch() as work, project.reporter.stage("Installing the toolchain", total) as bar:
        install_conda(list(zip(packages, paths, strict=True)), prefix, prefix, work, bar)
