"""Finding and installing the pip side of a lock."""

import base64
import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torchkiln.errors import Unavailable
from torchkiln.files import overwrite
from torchkiln.image.packages.staging import Staging
from torchkiln.lock.model import PIP_FILE, Lock, PipPackage
from torchkiln.lock.solve.other_indexes import real_address
from torchkiln.lock.torch.sources import TITLES, index_address
from torchkiln.net.downloads import Artifact
from torchkiln.net.index import page_links, project_links
from torchkiln.net.mirrors import MIRROR_HINT
from torchkiln.net.urls import redact
from torchkiln.project import Project
from torchkiln.target import Target
from torchkiln.text import Origin
from torchkiln.uv import run_uv

# uv starts a script with /bin/sh when its interpreter's path is long or holds a space.
_SHEBANG = re.compile(rb"#!/bin/sh\n'''exec' .*\n' '''\n|#!.*\n")


def pip_artifact(project: Project, lock: Lock, package: PipPackage) -> Artifact:
    where = Origin(f"{lock.label}/{PIP_FILE}", package.line)
    return Artifact(package.filename, package.sha256, partial(_locate, project, lock, package), str(where))


def _locate(project: Project, lock: Lock, package: PipPackage) -> str:
    if package.url:
        return real_address(project, package.url.partition("#")[0])
    if package.links:
        server = real_address(project, package.links)
        links = page_links(project.http, server)
    else:
        known = package.index in TITLES
        server = index_address(project, package.index, lock.variant) if known else real_address(project, package.index)
        links = project_links(project.http, server, package.name)
    for link in links:
        if link.filename == package.filename:
            return link.url
    raise Unavailable(
        f"{redact(server)} does not list {package.filename}", f"lock again with --upgrade, or {MIRROR_HINT}"
    )


def install_wheels(project: Project, staging: Staging, lock: Lock, wheels: Sequence[Path]) -> None:
    """Install exactly these files. Nothing is resolved again, so nothing can replace torch."""
    if not wheels:
        return
    # By name and not by path, so that the path is not recorded in the image.
    names = ["==".join(wheel.name.split("-")[:2]) for wheel in wheels]
    arguments: list[str | Path] = [
        *("pip", "install", "--python", staging.python, "--no-deps", "--no-index", "--no-cache", "--quiet"),
        *("--python-platform", Target(lock.platform, staging.series, lock.record.glibc).uv_platform, *names),
    ]
    if staging.interpreter:
        arguments += ["--prefix", staging.folder]
    for wheel in wheels:
        arguments += ["--find-links", wheel.parent]
    done = run_uv(project, arguments, staging.work, env={"UV_NO_INSTALLER_METADATA": "1"})
    done.require("installing the pip packages", "if the disk is full, TORCHKILN_CACHE moves the working space")
    (staging.folder / ".lock").unlink(missing_ok=True)  # uv's own


def relocate_scripts(staging: Staging) -> None:
    """Point the wheels' scripts at the image's Python rather than the staged one."""
    if staging.folder == staging.prefix:
        return
    home = str(staging.python.parents[1])
    staged = (os.fsencode(home), os.fsencode(shlex.quote(home)[1:-1]))
    for record in staging.site_packages.glob("*.dist-info/RECORD"):
        rows = record.read_text(encoding="utf-8").splitlines()
        changed = False
        for number, row in enumerate(rows):
            name = row.rsplit(",", 2)[0]
            script = staging.site_packages / name
            if name.startswith("../../../bin/") and script.is_file():
                content = script.read_bytes()
                first = _SHEBANG.match(content)
                if first and any(path in first[0] for path in staged):
                    content = f"#!{staging.prefix}/bin/python\n".encode() + content[first.end() :]
                    overwrite(script, content, 0o755)
                    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
                    rows[number], changed = f"{name},sha256={digest},{len(content)}", True
        if changed:
            overwrite(record, "\n".join(rows) + "\n")
