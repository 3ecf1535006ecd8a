"""Says what to do when `pip install` meets a read-only image. Python loads this only if an argument is "install"."""

import atexit
import os
import sys

_ELSEWHERE = ("-t", "--target", "--prefix", "--root", "--dry-run", "-h", "--help")
_HINT = """\
hint: this image is read-only. Outside it, `torchkiln add PACKAGE` and `torchkiln build` put a package into it.
      To only try one: torchkiln run --with PACKAGE -- COMMAND"""


def _advise() -> None:
    goes_elsewhere = any(word.partition("=")[0] in _ELSEWHERE for word in sys.argv)
    if "pip._internal.commands.install" in sys.modules and not (goes_elsewhere or os.access(sys.prefix, os.W_OK)):
        print(_HINT, file=sys.stderr)


atexit.register(_advise)
