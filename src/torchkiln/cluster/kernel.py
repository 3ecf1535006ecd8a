"""An image as a Jupyter kernel."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

from torchkiln.cluster.allocation import Allocation, ResourceRequest
from torchkiln.cluster.job_plan import container_for
from torchkiln.cluster.script import kernel_script
from torchkiln.errors import InputError
from torchkiln.files import write_atomic
from torchkiln.image.store import Image
from torchkiln.project import Project
from torchkiln.sites import Site

_LAUNCHER = "launch.sh"


def kernel_folder(project: Project, image: Image, name: str) -> Path:
    """Where Jupyter looks for it. Refuses what cannot work, and a kernel that is not ours."""
    if image.tag:
        raise InputError("a Docker image cannot be a kernel", "build it with --format sif")
    if image.manifest and "ipykernel" not in image.manifest.packages:
        raise InputError(f"{project.label(image.path)} has no ipykernel", "add ipykernel to the spec, and build again")
    if name and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        raise InputError(f"{name!r} cannot be a kernel's name", "use letters, digits, dots, dashes and underscores")
    name = name or re.sub(r"[^A-Za-z0-9_.-]+", "-", f"{project.root.name}-{image.path.stem}").strip(".-")
    shared = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "jupyter")
    folder = Path(os.environ.get("JUPYTER_DATA_DIR") or shared).expanduser().absolute() / "kernels" / name.lower()
    if (folder / "kernel.json").exists() and b'"torchkiln"' not in (folder / "kernel.json").read_bytes():
        raise InputError(f"{folder} is a kernel that torchkiln did not make", "choose another --name")
    return folder


def register_kernel(project: Project, site: Site, image: Image, folder: Path) -> None:
    # Unlike a queued job, a kernel should follow the image when it is built again.
    container = replace(container_for(project, Allocation(site, ResourceRequest()), [image]), images=(image.path,))
    description = {
        "argv": ["/bin/bash", *["-l"] * bool(site.modules), str(folder / _LAUNCHER), "{connection_file}"],
        "display_name": f"{folder.name} (torchkiln)",
        "language": "python",
        "interrupt_mode": "message",  # a signal would also reach the process that mounts the image
        "metadata": {"torchkiln": {"image": str(image.path)}},
    }
    write_atomic(folder / _LAUNCHER, kernel_script(container))
    write_atomic(folder / "kernel.json", json.dumps(description, indent=2) + "\n")
