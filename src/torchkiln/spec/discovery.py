"""Which file is the spec when the user does not say."""

from pathlib import Path

from torchkiln.assets import STARTER
from torchkiln.errors import InputError
from torchkiln.project import Project
from torchkiln.spec.readers.context import Source
from torchkiln.spec.readers.pyproject_toml import declares_dependencies
from torchkiln.text import read_text

STARTER_SPEC = STARTER / "environment.yml"

_USERS_OWN = ("environment.yml", "environment.yaml", "requirements.txt")


def starter_place(project: Project) -> Path:
    return project.settings.envs_dir / STARTER_SPEC.name


def is_starter(path: Path) -> bool:
    return path.is_file() and read_text(path, str(path)) == STARTER_SPEC.read_text(encoding="utf-8")


def find_spec(project: Project, recorded: Path | None) -> Path | None:
    """Return the recorded spec if it is still there, else the first of the usual names, else None."""
    own = [path for name in _USERS_OWN if (path := project.root / name).is_file()]
    usual = [path for path in (starter_place(project),) if path.is_file()] + own
    if _has_dependencies(pyproject := project.root / "pyproject.toml"):
        usual.append(pyproject)
    if (foreign_lock := project.root / "conda-lock.yml").is_file():
        usual.append(foreign_lock)
    found = list(dict.fromkeys([recorded, *usual] if recorded and recorded.is_file() else usual))
    if not found:
        return None
    chosen = own[0] if own and is_starter(found[0]) else found[0]
    others = ", ".join(project.label(path) for path in found if path != chosen)
    project.reporter.note(f"spec: {project.label(chosen)}" + (f" (passed over: {others})" if others else ""))
    return chosen


def _has_dependencies(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        source = Source(path, path.name, read_text(path, path.name))
        return declares_dependencies(source) or path.with_name("setup.py").is_file()
    except InputError:  # which matters only if it is the one that is chosen
        return True
