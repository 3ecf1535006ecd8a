"""Storing a project's code with a run, and writing it out again.

Source and settings are stored whole, so they outlast a rebase. Other files are left to git if the commit has them.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchkiln.cluster.snapshot import Snapshot
from torchkiln.image.project import working_copy
from torchkiln.project.model import Project
from torchkiln.project.settings import FILE_NAME
from torchkiln.runs.masking import Secrets, is_private
from torchkiln.runs.record import Code, Tree
from torchkiln.runs.store import Run, Store
from torchkiln.system.errors import InputError
from torchkiln.system.files import overwrite, remove_tree, sha256, sha256_file

_LARGEST_EDITED_FILE = 1 << 20


def store_code(
    project: Project, store: Store, snapshot: Snapshot | None, secrets: Secrets, data: Sequence[Path]
) -> Code:
    """Return the record of the code, having stored its files if there is a snapshot of them."""
    commit, edited = working_copy.head_commit(project), working_copy.edited_files(project)
    tree = store.put_tree(_stored_files(project, store, snapshot.files, edited, secrets, data)) if snapshot else None
    return Code(commit=commit, clean=not edited if commit else None, tree=tree)


def _stored_files(
    project: Project,
    store: Store,
    snapshot: Mapping[str, tuple[bytes, int]],
    edited: set[Path],
    secrets: Secrets,
    data: Sequence[Path],
) -> Tree:
    """Store the files of a snapshot, and those that differ from the commit. `data` has the inputs and the outputs."""
    root = project.root
    tracked = {path for path in working_copy.tracked_files(project) if _may_be_replayed(project, path)}
    edited = {path for path in edited if _may_be_replayed(project, path)}
    files, withheld = dict(snapshot), {}
    files.pop(FILE_NAME, None)  # it may hold secrets, and the record has all that a run takes from it
    for path in sorted(edited):
        name = project.relative(path)
        if name in files or not path.is_file() or any(map(path.is_relative_to, data)):
            continue
        if path.stat().st_size > _LARGEST_EDITED_FILE:
            withheld[name] = sha256_file(path)
        else:
            files[name] = (path.read_bytes(), path.stat().st_mode)
    for name in sorted(name for name in files if secrets.may_be_in(name, [files[name][0]])):
        withheld[name] = sha256([files.pop(name)[0]])
        project.reporter.note(f"{name} may hold a secret, so the record has only its digest")
    return Tree(
        files={name: store.put(*files[name]) for name in sorted(files)},
        executable=tuple(sorted(name for name, (_, mode) in files.items() if mode & 0o100)),
        rest_in_git=bool(tracked - edited - {root / name for name in snapshot}),
        deleted=tuple(sorted(project.relative(path) for path in edited if not os.path.lexists(path))),
        withheld=withheld,
    )


def write_code(project: Project, run: Run, folder: Path) -> list[str]:
    """Write the run's code into a new folder, without its withheld files. Return what could not be restored."""
    code, gaps = run.record.code, []
    tree = run.store.tree(code.tree)
    folder.mkdir(parents=True)
    if code.commit and (tree.rest_in_git or not code.tree):
        if working_copy.check_out(project, code.commit, folder):
            for path in sorted(folder.rglob("*")):
                name = str(path.relative_to(folder))
                is_left_out = name in tree.deleted or name in tree.withheld or is_private(name)
                if is_left_out or not _may_be_replayed(project, project.root / name):
                    remove_tree(path)
        else:
            gaps.append(f"git no longer has commit {code.commit[:12]}, so only source and settings were restored")
    if not code.tree and (gaps or not code.clean):
        message = f"run {run.id} has no copy of its code, as the project was too large, and git does not have it either"
        raise InputError(message, "commit the code before a run that is to be replayed")
    for name, digest in tree.files.items():
        remove_links_towards(folder, name)
        overwrite(folder / name, run.store.get(digest), 0o755 if name in tree.executable else 0o644)
    if changed := run.outcome.facts.get("changed"):
        gaps.append(f"the job had no snapshot, and found other code than it was submitted with: {', '.join(changed)}")
    return gaps


def add_withheld_files(project: Project, run: Run, folder: Path) -> list[str]:
    """Copy the files that the record has no copy of from the project. Return a sentence for each that has changed."""
    gaps = []
    for name, digest in run.store.tree(run.record.code.tree).withheld.items():
        path = project.root / name
        if path.is_file():
            remove_links_towards(folder, name)
            overwrite(folder / name, path.read_bytes(), path.stat().st_mode & 0o777)
        if not path.is_file() or sha256_file(path) != digest:
            gaps.append(
                f"the record has no copy of {name}, and it {'has changed' if path.is_file() else 'is not here'}"
            )
    return gaps


def remove_links_towards(folder: Path, name: str) -> None:
    """Remove a link that lies on the way to a path in the folder, so that nothing is written through it."""
    for step in reversed([Path(name), *Path(name).parents[:-1]]):
        if (folder / step).is_symlink():
            (folder / step).unlink()


def _may_be_replayed(project: Project, path: Path) -> bool:
    return path != project.root / FILE_NAME and not working_copy.is_ours(project, path)
