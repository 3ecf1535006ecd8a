"""Which file is the spec when the user does not say."""

import shlex
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.spec.loader import load_spec
from torchkiln.spec.neighbours import MANIFESTS
from torchkiln.spec.readers.context import Source
from torchkiln.spec.readers.pyproject_toml import declares_dependencies, default_groups
from torchkiln.spec.search import dependency_files
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import InputError
from torchkiln.system.text import brief, read_text

STARTER_SPEC = STARTER / "environment.yml"
BLANK_SPEC = STARTER / "blank.yml"
"""This starter pins nothing and has no locks. It is for code that is too old for the usual one."""

_USUAL = ("environment.yml", "environment.yaml", "requirements.txt")


def starter_place(project: Project) -> Path:
    return project.settings.envs_dir / STARTER_SPEC.name


def is_starter(path: Path) -> bool:
    return is_copy_of(STARTER_SPEC, path) or is_copy_of(BLANK_SPEC, path)


def is_copy_of(starter: Path, path: Path) -> bool:
    return path.is_file() and read_text(path, str(path)) == starter.read_text(encoding="utf-8")


def find_spec(project: Project, recorded: Path | None) -> Path | None:
    """Return the recorded spec if it is still there, else the first of the usual names, else what a search finds."""
    root = project.root
    found = [
        path for path in (recorded, starter_place(project), *map(root.joinpath, _USUAL)) if path and path.is_file()
    ]
    found = list(dict.fromkeys(found))
    empty = [path for path in found if path.name in _USUAL and not read_text(path, project.label(path)).strip()]
    found = [path for path in found if path not in empty]
    if not found:
        found = _search(project) + empty
    elif is_starter(found[0]):  # it gives way to a file of a usual name, unless it has been edited
        found = sorted(found + empty, key=is_starter)
    if found and found[0].name in _USUAL:
        found += empty
    if not found:
        return None
    used = {found[0], *map(found[0].with_name, MANIFESTS)}  # a lock beside the spec is followed
    others = brief([project.label(path) for path in dict.fromkeys(found) if path not in used])
    project.reporter.note(f"spec: {project.label(found[0])}" + (f" (passed over: {others})" if others else ""))
    return found[0]


def refuse_starter_beside_a_spec(project: Project, read: Collection[Path]) -> None:
    """Refuse the starter if a file that is not among the `read` ones asks for torch."""
    paths = (each.path for each in dependency_files(project) if not (each.is_side_file or is_starter(each.path)))
    if better := next((project.label(p) for p in paths if p not in read and _asks_for_torch(project, p)), None):
        starter = project.label(starter_place(project))
        hint = f"give --spec {shlex.quote(better)}; to keep the starter, make any edit to {starter}"
        raise InputError(f"the spec is the starter, although {better} asks for torch", hint)


def _asks_for_torch(project: Project, path: Path) -> bool:
    with suppress(InputError):
        return any(pin.requested and pin.origin.file for pin in load_spec(project.root, path, alone=True).torch)
    return False


def _search(project: Project) -> list[Path]:
    """Return the files that list packages, best first. Refuse to choose between equals."""
    candidates = [each for each in dependency_files(project) if not is_starter(each.path)]
    pyproject = [each for each in candidates if each.path == project.root / "pyproject.toml"]
    if pyproject and _declares_its_own(pyproject[0].path):
        candidates.insert(0, pyproject[0])
    else:  # it leaves its packages to the setup files, which are among the candidates
        candidates = [each for each in candidates if each not in pyproject] or pyproject
    if not candidates or candidates[0].is_side_file:
        if candidates:
            side = brief([project.label(each.path) for each in candidates])
            project.reporter.note(f"passed over {side}: for development, tests or docs; --spec takes one all the same")
        top = project.root / "pyproject.toml"
        return [top] if top.is_file() and default_groups(Source(top, top.name, read_text(top, top.name))) else []
    best = candidates[0]
    # Files in different parts of a repository are equals, whatever their kinds.
    equals = [
        c.path
        for c in candidates
        if c.rank == best.rank or (c.rank[:3] == best.rank[:3] and c.rank[1] and c.path.parent != best.path.parent)
    ]
    if len(set(equals)) > 1 and best not in pyproject:
        names = [project.label(path) for path in equals]
        raise InputError(
            f"several files could be the spec: {brief(names)}",
            f"choose one: torchkiln build --spec {shlex.quote(names[0])}",
        )
    return [each.path for each in candidates]


def _declares_its_own(pyproject: Path) -> bool:
    source = Source(pyproject, pyproject.name, read_text(pyproject, pyproject.name))
    return declares_dependencies(source) or "[tool.pixi" in source.text
