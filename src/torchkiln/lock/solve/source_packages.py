"""Requirements that no index resolves: wheels by address, git repositories, archives and folders."""

import re
from dataclasses import dataclass, replace
from email import message_from_string
from functools import partial
from importlib.metadata import Distribution
from pathlib import Path
from tempfile import mkdtemp
from urllib.parse import parse_qs

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN

from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.local_index import Stub
from torchkiln.net import trees
from torchkiln.net.downloads import Artifact, fetch
from torchkiln.net.urls import file_name, redact, stored_form
from torchkiln.project.model import Project
from torchkiln.spec.model import PipItem
from torchkiln.spec.readers.setup_files import declared_by_setup
from torchkiln.system.errors import InputError, KilnError
from torchkiln.system.files import sha256_file
from torchkiln.system.source_folders import copy_sources
from torchkiln.system.text import parse_toml, read_text


@dataclass(frozen=True)
class DirectRequirement:
    """A requirement that has been fetched to `path`."""

    item: PipItem
    path: Path
    package: PipPackage
    """This is its entry in the lock, short of the name and version that solving finds."""
    stub: Stub | None = None
    """This is set if it cannot be asked for its metadata before torch is installed."""

    @property
    def requirement(self) -> str:
        if self.stub:
            return str(replace(self.item, name=self.stub.name, url=""))
        return str(replace(self.item, url=self.path.as_uri()))


def obtain(project: Project, item: PipItem, work: Path, previous: tuple[PipPackage, ...]) -> DirectRequirement:
    """Fetch the item. A git requirement stays at its previous commit for as long as it is written the same."""
    folder = Path(mkdtemp(dir=work)) / "tree"
    try:
        with project.reporter.stage(f"Fetching {item.name or redact(item.url)}"):
            path, package = _fetch(project, item, folder, previous)
    except KilnError as error:
        raise type(error)(f"{error.message} ({item.origin})", error.hint, error.detail) from error
    if path.is_dir() and trees.builds_against_torch(path):
        return with_static_metadata(project, DirectRequirement(item, path, package))
    return DirectRequirement(item, path, package)


def _fetch(project: Project, item: PipItem, folder: Path, previous: tuple[PipPackage, ...]) -> tuple[Path, PipPackage]:
    url = stored_form(item.url)
    package = PipPackage(name=item.name, version="", url=url)
    if trees.is_git(url):
        asked = trees.GitAddress.parse(item.url)
        kept = next(
            (trees.GitAddress.parse(old.url).ref for old in previous if stored_form(old.asked) == url), asked.ref
        )
        commit = trees.check_out(project.http, project.cache, replace(asked, ref=kept), folder)
        pinned = stored_form(str(replace(asked, ref=commit)))
        return trees.package_folder(folder, url), package.model_copy(update={"url": pinned, "asked": url})
    if url.startswith("."):
        file = project.root / url
        if file.is_dir():
            return copy_sources(file, folder), package
    elif re.match(r"https?://|\$", url):
        address, _, fragment = item.url.partition("#")
        known = [old.sha256 for old in previous if stored_form(old.url) == url] or parse_qs(fragment).get(
            "sha256", [""]
        )
        locate = partial(project.http.requested_form, address)
        artifact = Artifact(file_name(address) or "source", known[0], locate, str(item.origin))
        [file] = fetch(project.http, project.cache, [artifact], f"Downloading {artifact.filename}")
    else:
        raise InputError(f"cannot fetch {redact(url)}", "use git+https://, https:// or a path")
    package = package.model_copy(update={"filename": file.name, "sha256": sha256_file(file)})
    return file if file.suffix == ".whl" else trees.package_folder(trees.unpack(file, folder), url), package


def with_static_metadata(project: Project, direct: DirectRequirement) -> DirectRequirement:
    stub, complete = static_metadata(direct.path)
    stub = replace(stub, name=stub.name or direct.item.name)
    if not stub.name:
        message = f"cannot tell which package {redact(direct.item.url)} is ({direct.item.origin})"
        raise InputError(message, "name it: NAME @ ADDRESS; and check that it has a setup.py or pyproject.toml")
    if not complete:
        project.reporter.warn(
            f"{stub.name} computes its dependencies while it builds, so the lock may lack some; "
            f"list them beside it ({direct.item.origin})"
        )
    return replace(direct, stub=stub)


def static_metadata(folder: Path) -> tuple[Stub, bool]:
    """Return what a source tree says about itself without being run, and whether that is all of it."""
    if (info := folder / "PKG-INFO").is_file():
        headers = message_from_string(read_text(info, info.name))
        requires = headers.get_all("Requires-Dist") or _egg_requirements(folder)
        return _stub(headers["Name"], headers["Version"], requires), True
    pyproject = folder / "pyproject.toml"
    table = parse_toml(read_text(pyproject, pyproject.name), pyproject.name) if pyproject.is_file() else {}
    project = table.get("project", {})
    declared = declared_by_setup(folder)
    if project and ("dependencies" not in project.get("dynamic", ()) or not declared):
        requires = _with_extras(project.get("dependencies", []), project.get("optional-dependencies", {}))
        return _stub(project.get("name"), project.get("version"), requires), "dependencies" in project
    if not declared:
        return Stub("", "0"), False
    requires = _with_extras(declared.install_requires, declared.extras_require)
    return _stub(project.get("name") or declared.name, declared.version, requires), declared.complete


def _stub(name: str | None, version: str | None, requires: list[str]) -> Stub:
    valid = version and re.fullmatch(VERSION_PATTERN, version, re.VERBOSE | re.IGNORECASE)
    return Stub(
        canonicalize_name(name or ""), str(version) if valid else "0", tuple(filter(None, map(_mended, requires)))
    )


def _mended(line: str) -> str:
    """Return a valid requirement or nothing. Old setuptools let versions such as ">=3." and ">=1.2.*" through."""
    try:
        return str(Requirement(re.sub(r"([<>]=?\s*\d[\d.]*?)\.\*?(?![\w.*])", r"\1", line)))
    except InvalidRequirement:
        return ""


def _egg_requirements(folder: Path) -> list[str]:
    found = [*folder.glob("*.egg-info/requires.txt"), *folder.glob("*/*.egg-info/requires.txt")]
    return (Distribution.at(found[0].parent).requires or []) if found else []


def _with_extras(plain: list[str], optional: dict[str, list[str]]) -> list[str]:
    lines = list(plain)
    for section, requirements in optional.items():
        extra, _, condition = section.partition(":")
        for line in requirements:
            requirement, _, marker = line.partition(";")
            markers = [f"({each})" for each in (marker.strip(), condition) if each]
            markers += [f'extra == "{canonicalize_name(extra)}"'] if extra else []
            lines.append(f"{requirement.strip()} ; {' and '.join(markers)}")
    return lines
