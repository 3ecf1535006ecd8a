"""Python runs this as it starts in a job that has no snapshot. Any release of Python can read it."""

import os
import sys


def _start_the_probe():  # type: () -> None
    try:
        with open(os.environ["TORCHKILN_PROBE"], "rb") as file:
            code = compile(file.read(), file.name, "exec")
        exec(code, {"__name__": "_torchkiln_probe"})
    except Exception:  # this Python is too old for it
        pass


def _run_the_hidden_hook():  # type: () -> None
    """Import the image's own sitecustomize, whose place this file has taken, as if we had never been there."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    _ours = sys.modules.pop(__name__)  # Python 2 would clear our globals
    __import__(__name__)  # if there is none, Python passes over the ImportError as it always does


if __name__ in ("sitecustomize", "usercustomize"):
    _start_the_probe()
if __name__ == "sitecustomize":
    _run_the_hidden_hook()
