"""An image as a Jupyter kernel."""

import json
import os
import re
from pathlib import Path

from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.project.sites import find_site
from torchkiln.runtime.describe import describe_run
from torchkiln.system.errors import InputError
from torchkiln.system.files import write_atomic
from torchkiln.workflows.launchers import write_launcher

_LAUNCHER = "launch.sh"


def kernel_folder(project: Project, image: Image, name: str) -> Path:
    """Return where Jupyter looks for the kernel. Refuse what cannot work, and a kernel that is not ours."""
    if image.tag or (image.manifest and image.manifest.kind == "oci"):
        raise InputError("a Docker or OCI image cannot be a kernel", "build it with --format sif")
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


def register_kernel(project: Project, image: Image, site: str, folder: Path) -> None:
    """Write the kernel. Unlike a queued job, it names the image's short name and so follows a rebuild."""
    spec = describe_run(project, find_site(project, site), image, "kernel")
    description = {
        "argv": ["/bin/bash", str(folder / _LAUNCHER), "{connection_file}"],
        "display_name": f"{folder.name} (torchkiln)",
        "language": "python",
        "interrupt_mode": "message",  # a signal would also reach the process that mounts the image
        "metadata": {"torchkiln": {"image": str(image.path)}},
    }
    write_launcher(project, image, spec, folder / _LAUNCHER, 'kiln_kernel "$@"')
    write_atomic(folder / "kernel.json", json.dumps(description, indent=2) + "\n")
