"""Python runs this as it starts in a job, so that the project's code comes from the snapshot.

Modules keep their paths in the working folder, since programs find their data and outputs through __file__.
"""

import io
import os
import sys
from importlib.machinery import (
    BYTECODE_SUFFIXES,
    EXTENSION_SUFFIXES,
    SOURCE_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    SourceFileLoader,
    SourcelessFileLoader,
)

_SNAPSHOT = __file__.rpartition("/python/")[0]
_CODE = os.path.join(_SNAPSHOT, "code")
_ROOT = os.readlink(os.path.join(_SNAPSHOT, "project"))
_LOADERS = (
    (ExtensionFileLoader, EXTENSION_SUFFIXES),
    (SourceFileLoader, SOURCE_SUFFIXES),
    (SourcelessFileLoader, BYTECODE_SUFFIXES),
)


def _both(path):
    """Return a path's place in the working folder and in the snapshot, whichever of them it names."""
    for resolve in (os.path.abspath, os.path.realpath):  # a link in the project may lead out of it, or into it
        for top in (_CODE, _ROOT):
            inside = os.path.relpath(resolve(path), resolve(top))
            if inside.split(os.sep)[0] != os.pardir:
                return tuple(os.path.normpath(os.path.join(each, inside)) for each in (_ROOT, _CODE))
    return path, ""


class _Loader(SourceFileLoader):
    def get_code(self, fullname):
        return SourceFileLoader(fullname, _both(self.path)[1] or self.path).get_code(fullname)


class _Finder(FileFinder):
    """Looks in the snapshot first. The working folder still gives what was not copied."""

    def __init__(self, path):
        working, copy = _both(path)
        if not os.path.isdir(copy):
            raise ImportError("the snapshot does not have this folder")
        super().__init__(working, *_LOADERS)
        self.copy = FileFinder(copy, *_LOADERS)

    def find_spec(self, fullname, target=None):
        spec = self.copy.find_spec(fullname, target)
        # A compiled module finds its libraries by its own path, so it is loaded from the working folder.
        if not spec or isinstance(spec.loader, ExtensionFileLoader):
            return super().find_spec(fullname, target) or spec
        working = None if spec.loader else super().find_spec(fullname, target)
        if working and working.loader:  # a module that was not copied wins over a mere folder, as it does outside
            return working
        if spec.submodule_search_locations:
            spec.submodule_search_locations = [_both(each)[0] for each in spec.submodule_search_locations]
        if isinstance(spec.loader, SourceFileLoader):
            spec.origin = _both(spec.origin)[0]
            spec.loader = _Loader(fullname, spec.origin)
        return spec


def _content(path):
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        return file.read()


def _run_the_copy_of_the_script():
    """Python opens the main script itself, where no finder has a say, so it is started again if that has changed."""
    script = getattr(sys, "argv", [""])[0]
    working, copy = _both(script)
    if script == copy != "":
        sys.argv[0] = sys.modules["__main__"].__file__ = working
    elif os.path.isfile(copy) and _content(script) != _content(copy):
        words = _content("/proc/self/cmdline").split(b"\0")[:-1]
        words[-len(sys.argv)] = copy
        os.execv(sys.executable, words)


def _open_code(path):
    """runpy reads scripts with this, and multiprocessing has it read the main one again in each worker."""
    copy = _both(path)[1]
    return open(copy if os.path.isfile(copy) else path, "rb")


def _start_the_probe():
    """Do the work of the watcher's hook, since Python itself runs only this one."""
    path = os.environ.get("TORCHKILN_PROBE", "")
    if sys.hexversion >= 0x030700F0 and os.path.isfile(path):
        exec(compile(_content(path), path, "exec"), {"__name__": "_torchkiln_probe"})


_run_the_copy_of_the_script()
_start_the_probe()
io.open_code = _open_code
sys.path_hooks.insert(0, _Finder)
sys.path_importer_cache.clear()
if __name__ == "sitecustomize":  # we hide the program's own, and Python passes over the ImportError if there is none
    sys.path.remove(os.path.dirname(__file__))
    del sys.modules[__name__]
    __import__(__name__)
