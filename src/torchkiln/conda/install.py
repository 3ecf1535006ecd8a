"""Installing locked conda packages, for a prefix that need not be the folder they are put in."""

import asyncio
import json
import os
from collections.abc import Sequence
from pathlib import Path

import rattler

from torchkiln.conda.lockfile import ALIAS, CondaPackage
from torchkiln.net.downloads import Artifact
from torchkiln.net.urls import expand
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError, ToolFailed
from torchkiln.system.files import overwrite, stays_inside
from torchkiln.system.process import set_for_libraries

_LOCAL_FIELDS = ("extracted_package_dir", "package_tarball_full_path", "link")


def limit_threads(count: int) -> None:
    """Keep rattler from starting a thread for every core of a login node. It reads these at its first use."""
    set_for_libraries(
        {name: os.environ.get(name, str(count)) for name in ("RAYON_NUM_THREADS", "TOKIO_WORKER_THREADS")}
    )


def conda_address(project: Project, url: str) -> str:
    if url.startswith(ALIAS):
        return project.mirrors.conda_alias + expand(url.removeprefix(ALIAS))
    return project.http.requested_form(url)


def conda_artifact(project: Project, package: CondaPackage) -> Artifact:
    return Artifact(package.filename, package.sha256, lambda: conda_address(project, package.url), str(package.origin))


def install_conda(
    packages: Sequence[CondaPackage],
    archives: Sequence[Path],
    folder: Path,
    prefix: Path,
    work: Path,
    beside: CondaPackage | None = None,
) -> None:
    """Unpack the packages' archives into `folder`, writing `prefix` into the files.

    `beside` is a Python that is taken to be there, which says where a noarch package goes.
    """
    present = [_record_of(beside)] if beside else []
    placeholder = record_path(folder, beside) if beside else None
    if placeholder:
        placeholder.parent.mkdir(parents=True, exist_ok=True)
        rattler.PrefixRecord(present[0], rattler.PrefixPaths()).write_to_path(placeholder, False)

    async def install() -> None:
        records = await asyncio.gather(*map(rattler.RepoDataRecord.from_package_archive, archives))
        await rattler.install(
            [*records, *present],
            folder,
            # Unpacked afresh from the verified archives, so no shared file can be stale or edited.
            cache_dir=work,
            alternative_target_prefix=prefix,
            execute_link_scripts=False,
            show_progress=False,
        )

    try:
        asyncio.run(install())
    except Exception as error:  # rattler's exceptions share no base class
        hint = "if the disk is full, TORCHKILN_CACHE moves the working space"
        raise ToolFailed("installing the conda packages failed", hint, str(error)) from error
    if placeholder:
        placeholder.unlink()
    for package in packages:
        _normalize_prefix_record(folder, package)


def _record_of(package: CondaPackage) -> rattler.RepoDataRecord:
    subdir = package.url.split("/")[-2]
    record = rattler.PackageRecord(package.name, package.version, rattler.BuildString(package.build), 0, subdir)
    return rattler.RepoDataRecord(record, package.filename, f"file:///{package.filename}", "file:///")


def record_path(folder: Path, package: CondaPackage) -> Path:
    return folder / "conda-meta" / f"{package.name}-{package.version}-{package.build}.json"


def _normalize_prefix_record(folder: Path, package: CondaPackage) -> None:
    """Take what the installer recorded about this machine out of a package's record."""
    path = record_path(folder, package)
    if not stays_inside(path, folder):
        raise InputError(f"{package.name} has a link that leads out of conda-meta ({package.origin})", "distrust it")
    record = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in _LOCAL_FIELDS}
    record |= {"url": package.url, "channel": package.url.rsplit("/", 2)[0].removeprefix(f"{ALIAS}/")}
    overwrite(path, json.dumps(record, sort_keys=True))
