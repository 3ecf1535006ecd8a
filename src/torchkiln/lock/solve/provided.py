"""The Python distributions that conda packages install, read from the packages themselves.

Names differ between the two worlds (pytables is tables, and conda's graphviz is not PyPI's),
so no table of names could keep a package from landing on both sides.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from email import message_from_bytes
from pathlib import Path

from conda_package_streaming.package_streaming import CondaComponent, stream_conda_component
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchkiln.conda.install import conda_artifact
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.lock.solve.local_index import Stub
from torchkiln.net.downloads import fetch
from torchkiln.project.model import Project
from torchkiln.system.cache import Bucket
from torchkiln.system.files import write_atomic

_METADATA = re.compile(r"(.*/)?site-packages/[^/]+\.(dist-info/METADATA|egg-info(/PKG-INFO)?|egg/EGG-INFO/PKG-INFO)")


@dataclass(frozen=True)
class Provided:
    stub: Stub
    by: CondaPackage


def provided_by(project: Project, packages: Sequence[CondaPackage]) -> dict[str, Provided]:
    candidates = [package for package in packages if "python" in package.depends]
    notes = {p.name: project.cache.path(Bucket.PROVIDES) / f"{p.sha256}.json" for p in candidates}
    unread = [package for package in candidates if not notes[package.name].exists()]
    archives = fetch(
        project.http, project.cache, [conda_artifact(project, p) for p in unread], "Downloading conda's Python packages"
    )
    for package, archive in zip(unread, archives, strict=True):
        write_atomic(notes[package.name], json.dumps(_distributions(archive)))
    provided = {}
    for package in candidates:
        for name, version, requires in json.loads(notes[package.name].read_bytes()):
            stub = Stub(name, _release(version, package.version), tuple(requires))
            provided[name] = Provided(stub, package)
    return provided


def _distributions(archive: Path) -> list[tuple[str, str, list[str]]]:
    found = []
    with archive.open("rb") as file:
        for tar, member in stream_conda_component(archive, file, CondaComponent.pkg):
            if member.isfile() and _METADATA.fullmatch(member.name) and (content := tar.extractfile(member)):
                headers = message_from_bytes(content.read())
                # conda has already met the plain dependencies; pip may still ask for an extra.
                optional = [line for line in headers.get_all("Requires-Dist", []) if re.search(r"extra *==", line)]
                found.append((str(canonicalize_name(headers["Name"] or "")), headers["Version"] or "", optional))
    return [entry for entry in found if entry[0]]


def _release(*candidates: str) -> str:
    """Return the first usable version. Conda builds often call themselves 0.0.0, 2.5.1.post303 or 0.20.1a0+abc."""
    versions = []
    for text in candidates:
        try:
            versions.append(Version(text))
        except InvalidVersion:
            continue
    if len(versions) == 2 and (versions[0].release == versions[1].release or not any(versions[0].release)):
        return versions[1].public
    return versions[0].public if versions else "0"
