"""The `torchkiln` command. This file imports nothing else until the search path is safe."""

import os
import sys
from pathlib import Path


def prefer_own_packages() -> None:
    """Search PYTHONPATH last: `module load` fills it with packages that are made for another Python."""
    ours = str(Path(__file__).parents[1])
    added = {os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(":") if folder}  # noqa: PTH100
    sys.path.sort(key=lambda folder: folder in added and folder != ours)


def main() -> None:
    prefer_own_packages()
    from torchkiln.cli.program import run_program

    run_program()


if __name__ == "__main__":
    main()
