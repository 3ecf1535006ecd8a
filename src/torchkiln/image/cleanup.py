"""What caches and old builds take. Only what torchkiln made is ever listed."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln.cache import Bucket
from torchkiln.conda.toolchain import toolchain_prefix
from torchkiln.errors import KilnError
from torchkiln.files import abandoned_scratch, remove_tree
from torchkiln.image.store import KINDS, current_path, docker_tag, read_manifest
from torchkiln.project import Project

_KEPT_BUILD = re.compile(rf"(.+)-[0-9a-f]{{12}}\.({'|'.join(KINDS)})")


@dataclass(frozen=True)
class Usage:
    what: str
    paths: tuple[Path, ...]
    spared: str = ""
    """Why it stays."""

    @property
    def size(self) -> int:
        return sum(map(_size, self.paths))


def cache_usage(project: Project, named_by_jobs: dict[str, str]) -> Iterator[Usage]:
    cache = project.cache
    for bucket in Bucket:
        entries = _entries(cache.path(bucket), bucket.pattern)
        if bucket is not Bucket.TOOLCHAIN:
            yield Usage(bucket.title, entries)
            continue
        for path in entries:
            in_use = path == toolchain_prefix(project)
            yield Usage(bucket.title, (path,), "in use" if in_use else _job_naming(path, named_by_jobs))
    yield Usage("interrupted work", tuple(abandoned_scratch(cache.work)))
    if (models := project.settings.models_dir).is_relative_to(cache.root) and models.exists():
        yield Usage("models", (models,), "offline jobs need them")


def build_usage(project: Project, named_by_jobs: dict[str, str]) -> Iterator[Usage]:
    """`named_by_jobs` has the text of each queued job."""
    folder = project.settings.out_dir / "builds"
    for path in _entries(folder, _KEPT_BUILD.pattern):
        name, kind = _KEPT_BUILD.findall(path.name)[0]
        current = current_path(project, name, kind)
        is_current = current.exists() and current.samefile(path)
        spared = "the current build" if is_current else _job_naming(path, named_by_jobs)
        with suppress(KilnError):
            if read_manifest(path) or (path / "conda-meta").is_dir():
                yield Usage(project.label(path), (path,), spared)
    yield Usage("interrupted builds", tuple(abandoned_scratch(folder)))


def remove(usage: Usage) -> None:
    for path in usage.paths:
        if path.suffix == ".docker" and (manifest := read_manifest(path)):
            from torchkiln.net.docker_daemon import remove_image

            remove_image(docker_tag(manifest))
        if path.is_dir() and not path.is_symlink():
            remove_tree(path)
        else:
            path.unlink(missing_ok=True)


def _job_naming(path: Path, named_by_jobs: dict[str, str]) -> str:
    return next((f"job {job} names it" for job, text in named_by_jobs.items() if path.name in text), "")


def _entries(folder: Path, pattern: str) -> tuple[Path, ...]:
    return tuple(sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name)))


def _size(path: Path) -> int:
    inside = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    total = 0
    for each in inside if path.is_dir() else [path]:
        with suppress(FileNotFoundError):
            total += each.lstat().st_size
    return total
