"""The `torchkiln` command. This file imports nothing else until the search path is safe."""

import gc
import os
import sys
from pathlib import Path


def prefer_own_packages() -> None:
    """Search PYTHONPATH last: `module load` fills it with packages that are made for another Python."""
    ours = str(Path(__file__).parents[1])
    added = {os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(":") if folder}  # noqa: PTH100
    sys.path.sort(key=lambda folder: folder in added and folder != ours)


def main() -> None:
    gc.disable()  # until a command starts: importing makes no garbage
    prefer_own_packages()
    from torchkiln.cli.program import run_program

    try:
        run_program()
    finally:
        gc.freeze()  # which spares a last collection at exit


if __name__ == "__main__":
    main()
