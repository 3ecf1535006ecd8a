"""The `torchkiln` command. This file imports nothing else until the search path is safe."""

import gc
import os
import sys


def use_utf8() -> None:
    """Start Python again in its UTF-8 mode under any other locale, so that text and paths always mean the same."""
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])


def prefer_own_packages() -> None:
    """Search PYTHONPATH last: `module load` fills it with packages that are made for another Python."""
    ours = os.path.dirname(os.path.dirname(__file__))
    added = {os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(":") if folder}
    sys.path.sort(key=lambda folder: folder in added and folder != ours)


def main() -> None:
    gc.disable()  # until a command starts: importing makes no garbage
    use_utf8()
    prefer_own_packages()
    from torchkiln.runtime.quick_start import cached_answer, start_if_cached

    start_if_cached(sys.argv[1:])
    if answer := cached_answer(sys.argv[1:]):
        sys.stdout.write(answer)
        return
    from torchkiln.cli.program import run_program

    try:
        run_program()
    finally:
        gc.freeze()  # which spares a last collection at exit


if __name__ == "__main__":
    main()
