"""The script behind wrappers and kernels, which starts the current build of an image long after it was written."""

import sys
from collections.abc import Sequence
from pathlib import Path

from torchkiln.image.freshness import keep_checksums
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.runtime.library import Value, standalone_script, with_env_file
from torchkiln.runtime.run_spec import RunSpec
from torchkiln.system.files import write_atomic

ENV_FILE = ".torchkiln-env.sh"


def write_launcher(
    project: Project, image: Image, spec: RunSpec, path: Path, call: str, parts: Sequence[Path] = (), **values: Value
) -> None:
    """Write a script that ends with `call`, and beside it the private file for the values of --env."""
    checksums = keep_checksums(project, image)
    # Any command that judges the image renews the checksums, and a dry run does nothing else.
    judge = [sys.executable, "-I", "-m", "torchkiln", "run", "--dry-run", f"--image={image.path}", "--", "true"]
    script = standalone_script(
        with_env_file(spec, path.with_name(ENV_FILE)),
        call,
        parts=parts,
        root=project.root,
        checksums=checksums,
        judge=judge if checksums else (),
        rebuild=image.manifest.rebuild_command if image.manifest else "",
        **values,
    )
    write_atomic(path, script)
