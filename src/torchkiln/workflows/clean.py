"""Freeing what caches and old builds take. Only what torchkiln made is ever listed."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.cluster.jobs import unfinished_jobs
from torchkiln.conda.toolchain import toolchain_prefix
from torchkiln.image.store import OUTPUTS, current_path
from torchkiln.project.model import Project
from torchkiln.system.cache import Bucket
from torchkiln.system.claims import abandoned_scratch
from torchkiln.system.errors import KilnError, ToolFailed
from torchkiln.system.files import disk_usage, remove_tree

_STORED_BUILD = re.compile(rf"(.+)-[0-9a-f]{{12}}\.({'|'.join(OUTPUTS)})(?:\.tar)?")


@dataclass(frozen=True)
class Usage:
    what: str
    paths: tuple[Path, ...]
    spared: str = ""
    """This is the reason why it stays, if it does."""
    remove: Callable[[], None] | None = None
    size: int = 0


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
        else:
            yield Usage(bucket.title, entries)
    yield Usage("interrupted work", tuple(abandoned_scratch(cache.work)))
    if (models := project.settings.models_dir).is_relative_to(cache.root) and models.exists():
        yield Usage("models", (models,), "offline jobs need them")


def _builds(project: Project, jobs: dict[str, str]) -> Iterator[Usage]:
    folder = project.settings.out_dir / "builds"
    for path in _entries(folder, _STORED_BUILD.pattern):
        name, kind = _STORED_BUILD.findall(path.name)[0]
        current = current_path(project, name, kind)
        spared = "the current build" if current.exists() and current.samefile(path) else _job_naming(path, jobs)
        with suppress(KilnError):
            image = OUTPUTS[kind].open(path)
            if image.manifest or (path / "conda-meta").is_dir():
                yield Usage(project.label(path), (path,), spared, image.remove)
    yield Usage("interrupted builds", tuple(abandoned_scratch(folder)))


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
    """`jobs` has the script of each job that may still run."""
    return next((f"job {job} names it" for job, text in jobs.items() if path.name in text), "")


def _entries(folder: Path, pattern: str) -> tuple[Path, ...]:
    return tuple(sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name)))
