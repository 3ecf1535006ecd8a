"""Finding the top of the project from one of its subfolders."""

import stat
from pathlib import Path

from torchkiln.project.settings import FILE_NAME

_OURS = (FILE_NAME, "envs/*/lock.json")
_SPECS = (
    *("requirements*.txt", "env*.y*ml", "conda*.y*ml", "envs/environment.yml"),
    *("pyproject.toml", "setup.py", "setup.cfg", "Pipfile", "pixi.toml"),
)


def find_root(cwd: Path, *, may_start_a_project: bool) -> Path:
    """Return the nearest folder with settings or a lock, else the nearest with a dependency file, else `cwd`.

    For a command that may start a project, a subfolder with a dependency file of its own is one.
    """
    folders = _candidates(cwd)
    for signs in [_OURS + _SPECS] if may_start_a_project else [_OURS, _SPECS]:
        for folder in folders:
            if any(any(folder.glob(pattern)) for pattern in signs):
                return folder
    return cwd


def root_markers(cwd: Path) -> list[Path]:
    """Return the paths of which one changes whenever `find_root` would give another answer."""
    folders = _candidates(cwd)
    return [*folders, *(folder / "envs" for folder in folders)]


def _candidates(cwd: Path) -> list[Path]:
    folders = [cwd]
    for parent in cwd.parents:
        if (folders[-1] / ".git").is_dir() or _holds_many_projects(parent):
            break
        folders.append(parent)
    return folders


def _holds_many_projects(folder: Path) -> bool:
    """Return whether a folder is like the home folder or /tmp, where a stray file must not steer all below it."""
    return folder in (Path.home().resolve(), folder.parent) or bool(folder.stat().st_mode & stat.S_IWOTH)
