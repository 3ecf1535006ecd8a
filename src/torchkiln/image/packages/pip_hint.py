"""The files with which a `pip install` in a read-only image ends in a hint."""

from torchkiln.image.packages.contents import site_packages
from torchkiln.lock.model import Lock
from torchkiln.system.assets import CONTAINERS

_MODULE = "_torchkiln_pip"
# PEP 668's marker would do for new pips only, and would also stop them where the image can be written.
_LOADER = f"import sys; 'install' in getattr(sys, 'argv', ()) and __import__('{_MODULE}')\n"


def pip_hint_files(lock: Lock) -> dict[str, bytes]:
    """Return each file's content by its path in the image."""
    start = f"{site_packages(lock)}/{_MODULE}"
    return {f"{start}.py": (CONTAINERS / f"project/{_MODULE}.py").read_bytes(), f"{start}.pth": _LOADER.encode()}
