"""Freeing what caches and old builds take. Only what torchkiln made is ever listed."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.cluster import slurm
from torchkiln.cluster.endings import RECORDS
from torchkiln.cluster.status import unfinished_jobs
from torchkiln.conda.toolchain import toolchain_prefix
from torchkiln.image.in_use import old_marks, user_of
from torchkiln.image.store import OUTPUTS, current_path
from torchkiln.project.model import Project
from torchkiln.runs.builds import builds_in_records
from torchkiln.runs.recording import REPLAYS
from torchkiln.system.cache import Bucket
from torchkiln.system.claims import abandoned_scratch
from torchkiln.system.errors import KilnError, ToolFailed
from torchkiln.system.files import disk_usage, remove_tree

_STORED_BUILD = re.compile(rf"(.+)-[0-9a-f]{{12}}\.({'|'.join(OUTPUTS)})(?:\.tar)?")
_SUBMIT_SECONDS = 60


@dataclass(frozen=True)
class Usage:
    what: str
    paths: tuple[Path, ...]
    spared: str = ""
    """This is the reason why it stays, if it does."""
    remove: Callable[[], None] | None = None
    size: int = 0
    is_recorded: bool = False
    """Recorded runs have used this build."""


def clean(project: Project, *, builds: bool, caches: bool, dry_run: bool) -> Iterator[Usage]:
    """Yield each thing that was removed or spared, with its size."""
    jobs = unfinished_jobs(project)
    with nullcontext("") if dry_run else project.cache.try_lock_all() as rival:
        found = [*(_builds(project, jobs) if builds else ()), *(_caches(project, jobs) if caches else ())]
        for usage in (each for each in found if each.paths):
            size, spared = sum(map(disk_usage, usage.paths)), usage.spared or (rival and "a build is running")
            try:
                if not (spared or dry_run):
                    _remove(project, usage)
            except KilnError as error:
                spared = error.message
            yield replace(usage, size=size, spared=spared)


def _caches(project: Project, jobs: dict[str, str]) -> Iterator[Usage]:
    cache = project.cache
    for bucket in Bucket:
        entries = _entries(cache.path(bucket), bucket.pattern)
        if bucket in (Bucket.TOOLCHAIN, Bucket.UNPACKED):
            for path in entries:
                yield Usage(
                    bucket.title, (path,), "in use" if path == toolchain_prefix(project) else _job_naming(path, jobs)
                )
        elif bucket is Bucket.EXTRAS:
            yield from (Usage(bucket.title, (p,), _job_naming(p, jobs) or _program_naming(p)) for p in entries)
        else:
            yield Usage(bucket.title, entries)
    yield Usage("interrupted work", tuple(abandoned_scratch(cache.work)))
    if (models := project.settings.models_dir).is_relative_to(cache.root) and models.exists():
        yield Usage("models", (models,), "offline jobs need them")


def _builds(project: Project, jobs: dict[str, str]) -> Iterator[Usage]:
    folder, recorded = project.settings.out_dir / "builds", builds_in_records(project.settings.runs_dir)
    for path in _entries(folder, _STORED_BUILD.pattern):
        name, kind = _STORED_BUILD.findall(path.name)[0]
        current = current_path(project, name, kind)
        spared = "the current build" if current.exists() and current.samefile(path) else _job_naming(path, jobs)
        spared = spared or user_of(path, folder.parent, jobs)
        with suppress(KilnError):
            image = OUTPUTS[kind].open(path)
            if image.manifest or (path / "conda-meta").is_dir():
                is_recorded = bool(image.manifest and image.manifest.id in recorded)
                yield Usage(project.label(path), (path,), spared, image.remove, is_recorded=is_recorded)
    for path in _entries(folder.parent / REPLAYS, r"[0-9a-f]{12}\w*-\d+|archive-[0-9a-f]{12}"):
        yield Usage(project.label(path), (path,), _job_naming(path, jobs))
    yield Usage("interrupted builds", tuple(abandoned_scratch(folder)))
    yield from _left_by_jobs(project, jobs)


def _left_by_jobs(project: Project, jobs: dict[str, str]) -> Iterator[Usage]:
    records = project.settings.logs_dir / RECORDS
    for path in _entries(records / "snapshots", "[0-9a-f]{12}"):
        yield Usage(f"snapshot {path.name}", (path,), _job_naming(path, jobs) or _being_submitted(project, path))
    values = _entries(records / "env", r"[0-9a-f]{16}\.sh")
    yield Usage(
        "values of --env", tuple(p for p in values if not (_job_naming(p, jobs) or _being_submitted(project, p)))
    )
    unfinished = (*abandoned_scratch(records / "snapshots"), *_entries(records / "snapshots", r"\..*\.part"))
    yield Usage("interrupted snapshots", unfinished)
    if marks := old_marks(project.settings.out_dir, jobs) if slurm.available() else ():
        yield Usage("notes of ended jobs", marks)


def _being_submitted(project: Project, path: Path) -> str:
    """Return a reason to spare a job's file that was written just now, and that no job's record names yet."""
    newest = max((each.stat().st_mtime for each in (project.settings.logs_dir / RECORDS).glob("*.json")), default=0)
    return "a job is being submitted" if path.stat().st_mtime > max(newest, time.time() - _SUBMIT_SECONDS) else ""


def _remove(project: Project, usage: Usage) -> None:
    if usage.remove:
        usage.remove()
    # Each is moved away first, so that an interruption leaves no half of it under its own name.
    with project.cache.scratch() as trash:
        for number, path in enumerate(usage.paths):
            with suppress(OSError):
                path.rename(trash / str(number))
            remove_tree(path)
    if left := [path for path in usage.paths if os.path.lexists(path)]:
        raise ToolFailed(f"{project.label(left[0])} cannot be removed")


def _job_naming(path: Path, jobs: dict[str, str]) -> str:
    """Return which of the jobs that may still run needs this path, or nothing."""
    return next((f"job {job} names it" for job, text in jobs.items() if path.name in text), "")


def _program_naming(path: Path) -> str:
    """Return which process on this host has the path in its variables, or nothing."""
    for variables in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if os.fsencode(path) in variables.read_bytes():
                return f"process {variables.parent.name} uses it"
    return ""


def _entries(folder: Path, pattern: str) -> tuple[Path, ...]:
    return tuple(sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name)))
