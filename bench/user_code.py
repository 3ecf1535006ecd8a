"""Loading a function of the user's, and saying where it failed."""

from __future__ import annotations

import importlib
import os
import re
import sys
import traceback
from pathlib import Path
from typing import Any, Callable

from .errors import BenchError


def check_name(target: str) -> None:
    if not re.fullmatch(r"[\w./-]+:[\w.]+", target):
        raise BenchError(f"{target!r} does not name a function", "write it as module:function, as in train:step")


def load(target: str) -> Callable[..., object]:
    name, _, attributes = target.partition(":")
    path = Path(name)
    if "/" in name or name.endswith(".py"):
        sys.path.insert(0, str(path.parent.resolve()))
        name = path.stem
    sys.path.insert(0, os.curdir)
    sys.argv = [name]  # it may parse arguments as it is imported
    try:
        found: Any = importlib.import_module(name)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
    except (Exception, SystemExit) as error:
        raise BenchError(
            f"cannot load {target}: {cause(error)}", "run this in the folder that has the module"
        ) from error
    return found  # type: ignore[no-any-return]


def cause(error: BaseException) -> str:
    """Describe an error, with the innermost place in the user's own files."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__)[1:] if "/lib/python" not in frame.filename]
    where = [f" ({Path(f.filename).name}:{f.lineno})" for f in frames if not f.filename.startswith("<")][-1:]
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0] + "".join(where)
