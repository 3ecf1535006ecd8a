"""Finding and installing the pip side of a lock."""

import base64
import hashlib
import os
import re
import shlex
from pathlib import Path

from torchkiln.catalog.target import Target
from torchkiln.image.manifest import PREFIX
from torchkiln.image.packages.staging import Staging
from torchkiln.lock.model import Lock
from torchkiln.project.model import Project
from torchkiln.project.uv import run_uv
from torchkiln.system.files import overwrite

# An installer starts a script with /bin/sh when its interpreter's path is long or holds a space.
SHEBANG = re.compile(rb"#!/bin/sh\n'''exec' .*\n(' '''\n)?|#!.*\n")


def install_wheel(project: Project, lock: Lock, staging: Staging, wheel: Path) -> None:
    """Install exactly this file. Nothing is resolved again, so nothing can replace torch.

    uv does it because the `installer` library takes twice as long on torch's wheel.
    """
    target = Target(lock.platform, lock.python_series, lock.record.glibc)
    # By name and not by path, so that the path is not recorded in the image.
    requirement = "==".join(wheel.name.split("-")[:2])
    arguments: list[str | Path] = [
        *("pip", "install", "--python", staging.python, "--no-deps", "--no-index", "--no-cache", "--quiet"),
        *("--python-platform", target.uv_platform, "--prefix", staging.environment),
        *("--find-links", wheel.parent.absolute().as_uri(), requirement),
    ]
    done = run_uv(project, arguments, staging.work, env={"UV_NO_INSTALLER_METADATA": "1"})
    done.require("installing the pip packages", "if the disk is full, TORCHKILN_CACHE moves the working space")
    (staging.environment / ".lock").unlink(missing_ok=True)  # uv's own
    _point_scripts_at_image(staging)


def _point_scripts_at_image(staging: Staging) -> None:
    """Make a wheel's scripts start the image's Python rather than the one that installed them."""
    home = str(staging.python.parents[1])
    staged = (os.fsencode(home), os.fsencode(shlex.quote(home)[1:-1]))
    for record in staging.environment.glob("lib/*/site-packages/*.dist-info/RECORD"):
        text = record.read_text(encoding="utf-8")
        for row, name in re.findall(r"(?m)^((\.\./\.\./\.\./bin/.*),.*,.*)$", text):
            script = record.parents[1] / name
            first = SHEBANG.match(content := script.read_bytes()) if script.is_file() else None
            if first and any(path in first[0] for path in staged):
                content = f"#!{PREFIX}/bin/python\n".encode() + content[first.end() :]
                overwrite(script, content, 0o755)
                text = text.replace(row, f"{name},{record_hash(content)},{len(content)}")
                overwrite(record, text)


def record_hash(content: bytes) -> str:
    """Return a file's hash as a wheel's RECORD spells it."""
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(content).digest()).decode().rstrip("=")
