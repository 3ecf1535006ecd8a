"""Finding the files and the source trees that the pip side of a lock names."""

from functools import partial
from pathlib import Path
from typing import Any

from torchkiln.lock.model import PIP_FILE, RECORD_FILE, Lock, LockedFile, PipPackage
from torchkiln.lock.solve.other_indexes import real_address
from torchkiln.lock.torch.sources import TITLES, index_address
from torchkiln.net import trees
from torchkiln.net.downloads import Artifact, fetch
from torchkiln.net.index import page_links, project_links
from torchkiln.net.mirrors import MIRROR_HINT
from torchkiln.net.urls import redact
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError, Unavailable
from torchkiln.system.files import fingerprint
from torchkiln.system.source_folders import copy_sources, source_digest
from torchkiln.system.text import Origin


def pip_artifact(project: Project, lock: Lock, package: PipPackage) -> Artifact:
    where = Origin(f"{lock.label}/{PIP_FILE}", package.line)
    return Artifact(package.filename, package.sha256, partial(_locate, project, lock, package), str(where))


def _locate(project: Project, lock: Lock, package: PipPackage) -> str:
    if not getattr(project.settings, setting := lock.record.prebuilt.get(package.name, ""), True):
        raise Unavailable(f"{package.filename} is on a server that the setting {setting} turns off", "lock again")
    if package.url:
        return real_address(project, package.url.partition("#")[0])
    if package.links:
        server = real_address(project, package.links)
        links = page_links(project.http, server)
    else:
        known = package.index in TITLES
        server = index_address(project, package.index, lock.variant) if known else real_address(project, package.index)
        links = project_links(project.http, server, package.name, hides_absence=package.index == "pytorch")
    # PyTorch's index can list several variants' files under one name.
    for link in sorted(links, key=lambda link: link.sha256 != package.sha256):
        if link.filename == package.filename:
            return link.url
    raise Unavailable(
        f"{redact(server)} does not list {package.filename}", f"lock again with --upgrade, or {MIRROR_HINT}"
    )


def requirement_artifact(project: Project, lock: Lock, tool: LockedFile) -> Artifact:
    server: dict[str, Any] = tool.model_extra or {"index": "pypi"}
    package = PipPackage(name=tool.name, version=tool.version, filename=tool.file, **server)
    return Artifact(tool.file, tool.sha256, partial(_locate, project, lock, package), f"{lock.label}/{RECORD_FILE}")


def source_identity(project: Project, package: PipPackage) -> str:
    """Return a hash of what a source package is made of, which is the same in every project."""
    if package.filename:
        subdirectory = trees.subdirectory_of(package.url)
        return fingerprint([package.sha256, subdirectory]) if subdirectory else package.sha256
    return fingerprint(package.url) if trees.is_git(package.url) else source_digest(_local_folder(project, package))


def source_tree(project: Project, lock: Lock, package: PipPackage, folder: Path, *, offline: bool) -> Path:
    """Put a copy of a source package into `folder`, and return where its setup.py or pyproject.toml is."""
    if package.filename:
        artifacts = [pip_artifact(project, lock, package)]
        [archive] = fetch(project.http, project.cache, artifacts, f"Downloading {package.filename}", offline=offline)
        return trees.package_folder(trees.unpack(archive, folder), package.url)
    if trees.is_git(package.url):
        address = trees.GitAddress.parse(package.url)
        trees.check_out(project.http, project.cache, address, folder, offline=offline)
        return trees.package_folder(folder, package.url)
    return copy_sources(_local_folder(project, package), folder)


def _local_folder(project: Project, package: PipPackage) -> Path:
    if not (project.root / package.url).is_dir():
        raise InputError(f"{package.url}, the source of {package.name}, is gone", "restore it, or lock again")
    return project.root / package.url
