"""Apptainer, micromamba and the compression libraries: pinned, and installed into the cache at first use."""

import filecmp
import json
from pathlib import Path

from torchkiln.catalog.platforms import host_platform, own_platform
from torchkiln.conda.first_use import own_lock, own_lock_place
from torchkiln.conda.lockfile import CondaPackage, read_conda_lock
from torchkiln.project.model import Project
from torchkiln.system.cache import Bucket
from torchkiln.system.claims import scratch
from torchkiln.system.files import fingerprint, sha256_file

_COMPLETE = ".complete"
# These are loaded into this process, where a damaged one would crash it, so their bytes are checked too.
_LOADED = ("lib/libdeflate.so", "lib/libzstd.so")


def tool(project: Project, name: str, *, offline: bool = False) -> Path:
    return toolchain(project, offline=offline) / "bin" / name


def toolchain(project: Project, *, offline: bool = False) -> Path:
    """Return the toolchain's prefix, having installed or mended it."""
    lock = own_lock(project, "toolchain", host_platform(), offline=offline)
    prefix = toolchain_prefix(project)
    if not _is_whole(prefix):
        with project.cache.lock_path(prefix):
            if not _is_whole(prefix):
                _install(project, lock, prefix, offline)
    return prefix


def tool_package(project: Project, name: str, *, offline: bool) -> CondaPackage:
    packages = read_conda_lock(own_lock(project, "toolchain", host_platform(), offline=offline))
    return next(package for package in packages if package.name == name)


def toolchain_downloads(project: Project, *, offline: bool = False) -> list[Path]:
    """Return the toolchain's packages in the download cache, in the order of its lock."""
    from torchkiln.conda.install import conda_artifact  # slow to import
    from torchkiln.net.downloads import fetch

    packages = read_conda_lock(own_lock(project, "toolchain", host_platform(), offline=offline))
    artifacts = [conda_artifact(project, package) for package in packages]
    return fetch(project.http, project.cache, artifacts, "Downloading the toolchain", offline=offline)


def toolchain_prefix(project: Project) -> Path:
    home, lock = project.cache.path(Bucket.TOOLCHAIN), own_lock_place(project, "toolchain", own_platform())
    # The programs have their own path written into them, so a moved cache gets a new copy.
    return home / fingerprint([lock.exists() and sha256_file(lock), str(home.resolve())])[:12]


def _is_whole(prefix: Path) -> bool:
    """Return whether the programs and libraries match what their installer recorded."""
    try:
        records = [json.loads(path.read_bytes()) for path in prefix.glob("conda-meta/*.json")]
        for file in (file for record in records for file in record["paths_data"]["paths"]):
            path, is_link = prefix / file["_path"], file["path_type"] != "hardlink"
            if (
                file["_path"].startswith(("bin/", "lib"))
                and path.stat().st_size != file.get("size_in_bytes")
                and not is_link
            ):
                return False
            if file["_path"].startswith(_LOADED) and not is_link and sha256_file(path) != file["sha256"]:
                return False
    except (OSError, ValueError, KeyError):
        return False
    return bool(records) and (prefix / _COMPLETE).exists()


def _install(project: Project, lock: Path, prefix: Path, offline: bool) -> None:
    from torchkiln.conda.install import install_conda, limit_threads  # slow to import

    limit_threads(project.jobs)
    packages, archives = read_conda_lock(lock), toolchain_downloads(project, offline=offline)
    with scratch(prefix.parent) as work, project.reporter.stage("Installing the toolchain"):
        install_conda(packages, archives, work / "new", prefix, work / "unpacked")
        (work / "new" / _COMPLETE).touch()
        if prefix.exists():
            project.reporter.note(f"the toolchain in {prefix} was damaged, and is mended")
            _mend(prefix, work / "new")
        else:
            (work / "new").rename(prefix)


def _mend(prefix: Path, new: Path) -> None:
    """Swap only the files that differ, each in one step, since other runs and jobs may be using the rest."""
    for path in sorted(new.rglob("*"), key=lambda path: path.name == _COMPLETE):
        old = prefix / path.relative_to(new)
        if path.is_symlink() or (path.is_file() and not (old.is_file() and filecmp.cmp(path, old, shallow=False))):
            old.parent.mkdir(parents=True, exist_ok=True)
            path.replace(old)
