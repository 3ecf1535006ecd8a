"""The packages of --with. They are installed into a folder of the cache, which a run puts on Python's path."""

import json
import re
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.catalog.platforms import find_platform
from torchkiln.catalog.target import Target
from torchkiln.image.manifest import Manifest
from torchkiln.image.outputs.image import Image
from torchkiln.image.packages.wheels import SHEBANG
from torchkiln.lock.model import PipPackage
from torchkiln.lock.plan import plan_lock
from torchkiln.lock.solve.extra_packages import add_instead, solve_around
from torchkiln.lock.solve.local_index import Stub
from torchkiln.lock.store import has_lock
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest
from torchkiln.project.sites import find_site
from torchkiln.project.uv import run_uv
from torchkiln.runtime.describe import describe_run
from torchkiln.runtime.launch import launcher
from torchkiln.runtime.run_spec import ExtraPackage, Extras
from torchkiln.spec.model import PipItem, Spec
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.system.cache import Bucket
from torchkiln.system.claims import scratch
from torchkiln.system.errors import InputError, Unavailable
from torchkiln.system.files import fingerprint, overwrite, write_atomic
from torchkiln.system.text import Origin

_LISTING = ".torchkiln.json"
_SECONDS_OF_A_SOLUTION = 24 * 3600
# pkg_resources serves Python 3.7, which lacks importlib.metadata.
_LIST_PACKAGES = """
import json, platform, sys
try:
    from importlib.metadata import distributions
    found = [(each.metadata["Name"], each.version, each.requires or []) for each in distributions()]
except ImportError:
    from pkg_resources import working_set
    found = [(each.project_name, each.version, []) for each in working_set]
json.dump([("python", platform.python_version(), []), *found], sys.stdout)
"""


def install_extras(project: Project, image: Image, requirements: Sequence[str]) -> Extras:
    """Return the folder with these packages and with all that they need and the image lacks."""
    if not (manifest := image.manifest):
        raise InputError("--with needs an image that torchkiln built", "leave it out, or build one: torchkiln build")
    items = [parse_requirement(text, Origin("--with")) for text in requirements]
    for text in (text for text, item in zip(requirements, items, strict=True) if item.url):
        raise InputError(f"--with takes a name and a version, and not {text!r}", "put it into the spec instead")
    spec = Spec()
    if has_lock(project.settings.envs_dir / manifest.name):  # its private indexes hold for these packages too
        spec = plan_lock(project, LockRequest(name=manifest.name)).spec or spec
    indexes = [address.url for address in spec.of_kind("index", "links")]
    sources = [project.mirrors.pip_index, indexes, bool(spec.without_pypi)]
    asked, folders = sorted(map(str, items)), project.cache.path(Bucket.EXTRAS)
    note = project.cache.path(Bucket.NOTES) / f"{fingerprint(['--with', manifest.id, asked, sources])}.json"
    with project.cache.shared_lock(), project.cache.lock_path(note):
        folder = folders / json.loads(note.read_bytes())["folder"] if note.exists() else None
        if not (folder and folder.exists() and time.time() - note.stat().st_mtime < _SECONDS_OF_A_SOLUTION):
            try:
                folder = _solve_and_install(project, image, manifest, spec, items)
            except Unavailable as error:  # a compute node may have no network
                if not (folder and folder.exists()):
                    raise
                project.reporter.note(f"--with keeps the versions of an earlier call: {error.message}")
            write_atomic(note, json.dumps({"asked": asked, "folder": folder.name}))
    extras = Extras(folder=str(folder), packages=json.loads((folder / _LISTING).read_bytes()))
    if extras.packages:
        project.reporter.note(f"with {', '.join(f'{each.name} {each.version}' for each in extras.packages)}")
    return extras


def _solve_and_install(project: Project, image: Image, manifest: Manifest, spec: Spec, items: list[PipItem]) -> Path:
    """Return the folder with today's solution. It is named after its files, so one that is in use never changes."""
    series, folders = ".".join(manifest.python.split(".")[:2]), project.cache.path(Bucket.EXTRAS)
    target = Target(find_platform(manifest.platform), series, project.settings.glibc)
    with scratch(folders) as work:
        solved = solve_around(project, spec, items, _installed(project, image), target, work)
        folder = folders / fingerprint([manifest.id, sorted(package.sha256 for package, _ in solved)])[:24]
        with project.cache.lock_path(folder):
            if not folder.exists():
                _install(project, solved, target, items, work / "packages")
                (work / "packages").rename(folder)
    return folder


def _install(
    project: Project, solved: Sequence[tuple[PipPackage, Path]], target: Target, items: list[PipItem], folder: Path
) -> None:
    folder.mkdir()
    if solved:
        arguments = [
            *("pip", "install", "--quiet", "--no-deps", "--link-mode=copy", "--target", str(folder)),
            *("--python", sys.executable, "--python-version", target.python, "--python-platform", target.uv_platform),
            *(str(file) for _, file in solved),
        ]
        done = run_uv(project, arguments, folder.parent, env={"UV_NO_INSTALLER_METADATA": "1"})
        done.require("installing the packages of --with", f"if one has to be compiled, {add_instead(items)}")
    from_source = {package.name for package, _ in solved if package.from_source}
    for wheel in folder.glob("*.dist-info/WHEEL"):  # it was built here, so only pure Python fits the image
        if (name := canonicalize_name(wheel.parent.name.partition("-")[0])) in from_source and not _is_pure(wheel):
            raise InputError(f"{name} has no wheel for this image, and has to be compiled", add_instead(items))
    for script in folder.glob("bin/*"):
        with suppress(IsADirectoryError):
            if (first := SHEBANG.match(content := script.read_bytes())) and b"python" in first[0]:
                overwrite(script, b"#!/usr/bin/env python3\n" + content[first.end() :], 0o755)
    packages = [ExtraPackage(name=p.name, version=p.version, file=p.filename, sha256=p.sha256) for p, _ in solved]
    overwrite(folder / _LISTING, json.dumps([package.model_dump() for package in packages]))


def _is_pure(wheel: Path) -> bool:
    return bool(re.search(rb"(?m)^Tag: \S+-none-any\s*$", wheel.read_bytes()))


def _installed(project: Project, image: Image) -> list[Stub]:
    """Return the Python distributions in the image, and Python itself. A lock does not say which ones conda brings."""
    with launcher(project, describe_run(project, find_site(project), image).changed(gpu="cpu")) as found:
        done = found.capture(["python3", "-I", "-c", _LIST_PACKAGES]).require("listing the image's packages")
    # What an installed package needs is there already, and conda may have given it another version. Extras still count.
    return [
        Stub(canonicalize_name(name), version, tuple(line for line in requires if re.search(r"\bextra *==", line)))
        for name, version, requires in json.loads(done.stdout.splitlines()[-1])
        if name and version
    ]
