"""The files that make the user's own packages importable, with their scripts and their metadata."""

import posixpath
import re

from packaging.utils import canonicalize_name

from torchkiln.image.manifest import ENVIRONMENT, PREFIX, ProjectRecord
from torchkiln.image.packages.contents import site_packages
from torchkiln.image.packages.wheels import record_hash
from torchkiln.lock.model import Lock
from torchkiln.project.model import Project
from torchkiln.spec.model import Spec
from torchkiln.spec.own_package import SCRIPT_GROUPS, OwnPackage
from torchkiln.spec.readers.package_metadata import own_packages
from torchkiln.system.assets import CONTAINERS

_LOADER = "_torchkiln_project"
_SCRIPT = """#!{prefix}/bin/python
import sys
from functools import reduce
from importlib import import_module

if __name__ == "__main__":
    sys.exit(reduce(getattr, {attributes}, import_module({module!r}))())
"""


def packages_to_install(project: Project, spec: Spec | None, lock: Lock) -> tuple[OwnPackage, ...]:
    """Return the user's own packages, except those that the spec asks to have installed like any other."""
    found = {}
    for package in own_packages(project, spec):
        if (name := canonicalize_name(package.name)) in (*lock.record.requested, *lock.record.torch):
            effect = f"that is installed, and not the working copy that {package.file} describes"
            project.reporter.note(f"the spec asks for {name}, so {effect}")
        else:
            found[name] = package
    return tuple(found.values())


def installed_files(record: ProjectRecord, lock: Lock) -> dict[str, bytes]:
    """Return each file's content by its path in the image. No path of this machine is among them."""
    site, packages = site_packages(lock), record.packages
    marker = None if record.included else packages[0].file
    folders = [folder for package in packages for folder in package.folders] if packages else ["."]
    renamed = {name: folder for package in packages for name, folder in package.renamed.items()}
    files = {
        f"{site}/{_LOADER}.py": (CONTAINERS / f"project/{_LOADER}.py").read_bytes(),
        f"{site}/{_LOADER}.pth": f"import {_LOADER}; {_LOADER}.add{(marker, folders, renamed)!a}\n".encode(),
    }
    for package in packages:
        files |= _distribution(package, site)
    return files


def _distribution(package: OwnPackage, site: str) -> dict[str, bytes]:
    info = f"{site}/{canonicalize_name(package.name).replace('-', '_')}-{package.version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {package.name}", f"Version: {package.version}"]
    lines = {
        f"{info}/METADATA": [*metadata, *(f"Requires-Dist: {each}" for each in package.requires)],
        f"{info}/INSTALLER": ["torchkiln"],
        f"{info}/entry_points.txt": [
            line
            for group, entries in package.entry_points.items()
            for line in (f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()))
        ],
    }
    files = {path: "".join(f"{line}\n" for line in each).encode() for path, each in lines.items()}
    for group in SCRIPT_GROUPS:
        for name, target in package.entry_points.get(group, {}).items():
            module, function = re.findall(r"[\w.-]+", target)[:2]
            script = _SCRIPT.format(prefix=PREFIX, module=module, attributes=function.split("."))
            files[f"{ENVIRONMENT}/bin/{name}"] = script.encode()
    rows = [f"{posixpath.relpath(path, site)},{record_hash(data)},{len(data)}\n" for path, data in files.items()]
    return files | {f"{info}/RECORD": "".join([*rows, f"{posixpath.relpath(info, site)}/RECORD,,\n"]).encode()}
