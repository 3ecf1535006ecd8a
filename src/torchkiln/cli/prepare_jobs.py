"""The program that runtime/slurm_jobs.sh calls before a first sbatch. It takes the project, the site and the image."""

import os
import sys
from pathlib import Path

from torchkiln.cli.terminal import Terminal
from torchkiln.project.model import Project
from torchkiln.project.settings import load_settings
from torchkiln.system.errors import KilnError
from torchkiln.workflows.inner_jobs import job_prelude


def main(root: str, site: str, image: str) -> int:
    terminal = Terminal()
    try:
        project = Project(Path(root), load_settings(Path(root), os.environ), terminal)
        print(job_prelude(project, site, Path(image)))
    except KilnError as error:
        terminal.fail(error)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
