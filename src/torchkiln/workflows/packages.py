"""Adding and removing packages: the spec and its locks change together, or not at all."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.lock import store
from torchkiln.lock.ensure import solve_locks
from torchkiln.lock.model import RECORD_FILE, Lock, changes
from torchkiln.lock.plan import LockPlan, named_spec, platform_of
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest
from torchkiln.project.settings import FILE_NAME, conda_setting
from torchkiln.spec.discovery import find_spec
from torchkiln.spec.editing.editor import EditedFile, SpecEditor
from torchkiln.spec.further import PACKAGE_FILES
from torchkiln.spec.loader import load_spec
from torchkiln.system.errors import InputError
from torchkiln.system.files import writing
from torchkiln.system.reporter import Reporter
from torchkiln.system.text import as_if_written, read_text
from torchkiln.workflows.lock import plan_locks


@dataclass(frozen=True)
class PackageEdit:
    edits: list[str]
    files: list[Path]
    locks: dict[str, list[str]]
    """This has what changed in each lock, by its name."""


def add_packages(
    project: Project, entries: Sequence[str], spec: str, group: str = "", *, conda: bool, dry_run: bool
) -> PackageEdit:
    def edit(editor: SpecEditor) -> None:
        for entry in entries:
            is_a_path = entry.startswith(".") and not conda  # which the spec's reader will look for beside the spec
            path = os.path.relpath(project.cwd / entry, editor.paths[0].parent) if is_a_path else ""
            editor.add((path if path.startswith(".") else f"./{path}") if is_a_path else entry, conda=conda)

    return _change(project, spec, group, edit, dry_run=dry_run)


def remove_packages(
    project: Project, names: Sequence[str], spec: str, group: str = "", *, conda: bool, dry_run: bool
) -> PackageEdit:
    def edit(editor: SpecEditor) -> None:
        for name in dict.fromkeys(names):
            editor.remove(name, conda=conda)

    return _change(project, spec, group, edit, dry_run=dry_run)


def _change(
    project: Project, given: str, group: str, edit: Callable[[SpecEditor], None], *, dry_run: bool
) -> PackageEdit:
    before = _lock_files(project)
    folders = {name: project.settings.envs_dir / name for name in store.lock_names(project.settings.envs_dir)}
    specs = {
        name: project.root / store.read_lock(each, project.label(each)).record.spec.path
        for name, each in folders.items()
    }
    path = _choose_spec(project, given, [each for each in specs.values() if each.is_file()])
    editor = SpecEditor(project, [path] if group else _files_with_packages(project, path), group)
    edit(editor)
    edited = [file for file in (*editor.files, editor.settings) if file.is_changed]
    if editor.files[0].is_changed and not editor.files[0].text.strip():
        raise InputError(f"that would leave {project.label(path)} empty", "add torch first, which every image has")
    project = replace(project, settings=replace(project.settings, conda=conda_setting(editor.settings.text)))
    with as_if_written({file.path: file.content for file in edited}):
        own = [name for name, spec in specs.items() if spec == path]
        plans = _plans(project, own) or plan_locks(project, LockRequest(spec=project.label(path)))
        # Another spec may take in an edited file, and the setting holds for all.
        others = (
            _plans(project, [name for name, spec in specs.items() if spec != path and spec.is_file()]) if own else []
        )
        touched = {file.path for file in edited}
        plans += [p for p in others if editor.settings.is_changed or (p.spec and touched & set(p.spec.files))]
    solved = solve_locks(project, plans)
    if not dry_run:
        with project.cache.lock_path(project.settings.envs_dir):
            if changed := [file.path for file in (*editor.files, editor.settings) if file.was_changed_on_disk]:
                raise InputError(f"{project.label(changed[0])} was changed meanwhile", "run the command again")
            if _lock_files(project) != before:
                raise InputError("a lock was changed meanwhile", "run the command again")
            _write_together(edited, solved)
    for plan in (plan for plan in plans if group and plan.spec and not plan.stale_reason):
        project.reporter.note(f"{plan.name} is unchanged; to lock a group that it leaves out, give --group {group}")
    locks = {
        plan.name: changes(plan.existing.versions if plan.existing else {}, lock.versions) for plan, lock in solved
    }
    return PackageEdit(editor.changes, [file.path for file in edited], locks)


def _lock_files(project: Project) -> dict[Path, bytes]:
    return {path: path.read_bytes() for path in project.settings.envs_dir.glob(f"*/{RECORD_FILE}")}


def _write_together(edited: Sequence[EditedFile], solved: Sequence[tuple[LockPlan, Lock]]) -> None:
    """Write every file in full before any is replaced, so that a full disk changes nothing."""
    with ExitStack() as drafts:
        for plan, lock in solved:
            if plan.stale_reason:
                drafts.enter_context(store.writing_lock(plan.folder, lock))
        for file in edited:
            drafts.enter_context(writing(file.path, file.content))


def _plans(project: Project, names: Sequence[str]) -> list[LockPlan]:
    """Return a plan for each named lock, which keeps its own flavor and platform whatever the settings are."""
    quiet = replace(project, settings=replace(project.settings, flavor=""), reporter=Reporter())
    return [
        plan
        for name in names
        for plan in plan_locks(quiet, LockRequest(name=name, platform=platform_of(project, name).name))
    ]


def _choose_spec(project: Project, given: str, locked: Sequence[Path]) -> Path:
    candidates = {named_spec(project, given) or find_spec(project, recorded) for recorded in set(locked) or [None]}
    paths = sorted(path for path in candidates if path)
    if len(paths) > 1:
        names = [project.label(path) for path in paths]
        raise InputError(f"the locks here are of several specs: {', '.join(names)}", f"choose one: --spec {names[0]}")
    pyproject = project.root / "pyproject.toml"
    if not paths and pyproject.is_file() and "[project]" in read_text(pyproject, pyproject.name):
        return pyproject
    if not paths:
        raise InputError("there is no spec to edit", "`torchkiln init` writes one, or make an empty requirements.txt")
    return paths[0]


def _files_with_packages(project: Project, path: Path) -> list[Path]:
    """Return the spec, and the files from which it takes packages. One that only limits versions is not among them."""
    if not read_text(path, project.label(path)).strip():
        return [path]
    spec = load_spec(project.root, path, platform=project.platform)
    named = (Path(os.path.normpath(project.root / line.origin.file)) for line in spec.lines)
    # What a package in another folder requires is that package's own affair.
    ours = (each for each in named if each.name not in PACKAGE_FILES or each.parent in (project.root, path.parent))
    return list(dict.fromkeys([path, *(each for each in ours if each.name != FILE_NAME)]))
