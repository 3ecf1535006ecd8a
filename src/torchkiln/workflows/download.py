"""Fetching the models and data sets that a user names, or those that the project has locked."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln.cluster.huggingface import fetch_repository, resolve_repository, serve_offline
from torchkiln.cluster.models import Kind, lock_repository, locked_repositories
from torchkiln.project.model import Project
from torchkiln.system.errors import UsageError


@dataclass(frozen=True)
class Download:
    kind: Kind
    name: str
    commit: str | None
    """A dry run does not ask the hub, so it knows only a locked commit."""
    folder: Path


def download(
    project: Project, names: Mapping[Kind, Sequence[str]], revision: str, include: Sequence[str], *, dry_run: bool
) -> Iterator[Download]:
    """Fetch the named repositories and lock them. With no name, fetch the locked ones at their commits."""
    named, locked = [(kind, name) for kind in names for name in names[kind]], locked_repositories(project)
    if not named and (revision or include or not locked):
        raise UsageError("which model?", "add --model or --dataset, as in --model distilbert/distilgpt2")
    if dry_run:
        home = project.settings.models_dir
        unlocked = [Download(kind, name, None, home) for kind, name in named]
        yield from unlocked or (Download(each.kind, each.name, each.commit, home) for each in locked)
        return
    for repository in [resolve_repository(*each, revision, include) for each in named] or locked:
        folder = fetch_repository(project, repository)
        serve_offline(project, repository)
        if named:
            lock_repository(project, repository)
        yield Download(repository.kind, repository.name, repository.commit, folder)
