"""Finding the runs that a user means, by an id or by a file that they wrote."""

import os
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.runs.catalog import resolve_id, summaries, writers_of
from torchkiln.runs.digests import combined, file_digests
from torchkiln.system.errors import InputError


class NoSuchRun(InputError):
    """No record names a file."""


def runs_named(project: Project, word: str) -> tuple[list[str], dict[str, Path]]:
    """Return the ids that a word stands for, the oldest first. For a file, also return that file by its digest."""
    folder, path = project.settings.runs_dir, project.cwd / word
    if not (word and os.path.exists(path)):  # noqa: PTH110 (Path.exists raises on a long name)
        return [resolve_id(folder, word)], {}
    if not path.is_file():
        raise InputError(f"{word} is not a file", "name one of the files that the run wrote, or the run's id")
    digest = combined(file_digests(project, path))
    if not (found := writers_of(folder, digest)):
        hint = "a run's outputs are recorded if --writes names them, and a file that was changed since is not found"
        raise NoSuchRun(f"no recorded run wrote a file with the content of {word}", hint)
    return [each["id"] for each in summaries(folder, found, project.reporter)], {digest: path}


def one_run(project: Project, word: str) -> tuple[str, dict[str, Path]]:
    """Return what `runs_named` does, with the newest of several runs that wrote a file."""
    found, files = runs_named(project, word)
    if len(found) > 1:
        project.reporter.note(f"{len(found)} runs wrote this content; the newest is {found[-1]}")
    return found[-1], files
