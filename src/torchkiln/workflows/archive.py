"""From the runs that a user names to one archive of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.runs.archive.reader import is_archive
from torchkiln.runs.archive.writer import gather, write_archive
from torchkiln.runs.sources import InProject
from torchkiln.runs.store import Store
from torchkiln.system.errors import InputError
from torchkiln.workflows.runs import one_run


@dataclass(frozen=True)
class Archived:
    path: str
    runs: list[str]
    bytes: int | None = None
    sha256: str | None = None


def archive_runs(project: Project, words: Sequence[str], output: str, *, with_inputs: bool, dry_run: bool) -> Archived:
    target, store = project.cwd / output, Store(project.settings.runs_dir)
    if target.exists() and not is_archive(target):
        raise InputError(f"{output} is in the way, and is no archive of runs", "give --output another name")
    named = [one_run(project, word) for word in words]
    moved: dict[str, Path] = {digest: path for _, files in named for digest, path in files.items()}
    runs = sorted(map(store.load, {run for run, _ in named}), key=lambda run: (run.record.created, run.id))
    for run in runs:
        run.require_replayable()
    ids = [run.id for run in runs]
    if dry_run:
        return Archived(output, ids)
    with project.cache.shared_lock(), project.cache.scratch() as work:
        members = gather(project, [InProject(project, run, moved) for run in runs], work, with_inputs=with_inputs)
        digest = write_archive(project, members, target)
    return Archived(output, ids, target.stat().st_size, digest)
