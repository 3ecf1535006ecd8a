"""Python runs this as it starts, so that the project's own packages can be imported from where they are."""

import os
import sys

_VARIABLE = "TORCHKILN_PROJECT"


def add(marker, folders, renamed):
    """Make the project's modules importable. `marker` is a file at its top, or None if the image has a copy."""
    root = _working_copy(marker) if marker else os.path.normpath(os.path.join(__file__, "../../../../project"))
    if root:
        paths = (os.path.normpath(os.path.join(root, folder)) for folder in folders)
        sys.path.extend([path for path in paths if path not in sys.path])
        if renamed:
            sys.meta_path.append(_Finder({name: os.path.join(root, folder) for name, folder in renamed.items()}))


def _working_copy(marker):
    """Return the folder that torchkiln names, or under a plain `apptainer exec` the current one or one above it."""
    if os.environ.get(_VARIABLE):
        return os.environ[_VARIABLE]
    folder = os.curdir
    while not os.path.isfile(os.path.join(folder, marker)):
        above = os.path.join(folder, os.pardir)
        if not os.path.isdir(above) or os.path.samefile(folder, above):
            return None
        folder = above
    os.environ[_VARIABLE] = os.path.abspath(folder)  # for a child process that starts somewhere else
    return os.environ[_VARIABLE]


class _Finder:
    """Finds the packages whose folders have another name, as setuptools' package_dir allows."""

    def __init__(self, folders):
        self.folders = folders

    def find_spec(self, name, path=None, target=None):
        from importlib.util import spec_from_file_location

        if name not in self.folders:
            return None
        return spec_from_file_location(name, os.path.join(self.folders[name], "__init__.py"))
