"""The program that runtime/slurm_jobs.sh calls before a first sbatch.

It takes the project, the site, the image and a Caller. The values of the caller's --env come in a variable.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from torchkiln.cli.terminal import Terminal
from torchkiln.project.model import Project
from torchkiln.project.settings import load_settings
from torchkiln.runtime.library import parse_env_variable
from torchkiln.runtime.run_spec import Caller
from torchkiln.system.errors import KilnError
from torchkiln.workflows.inner_jobs import job_prelude


def main(root: str, site: str, image: str, caller: str = "{}") -> int:
    terminal = Terminal()
    try:
        settings = load_settings(Path(root), os.environ)
        settings = replace(settings, env={**settings.env, **parse_env_variable(os.environ)})
        project = Project(Path(root), settings, terminal)
        print(job_prelude(project, site, Path(image), Caller.model_validate(json.loads(caller))))
    except KilnError as error:
        terminal.fail(error)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
