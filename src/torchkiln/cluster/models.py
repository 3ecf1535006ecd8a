"""The project's lock of models and data sets, and the Hugging Face cache that holds them. It needs no hub library."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from torchkiln.project.model import Project
from torchkiln.project.sites import Site
from torchkiln.system.errors import InputError
from torchkiln.system.files import write_atomic
from torchkiln.system.records import Model, Record, parse_record
from torchkiln.system.text import read_text

MODELS_MARKER = ".torchkiln"
"""This file marks a Hugging Face cache that `download` has filled. start.sh looks for it too."""
_UNFINISHED = ".torchkiln-unfinished"
_REMEDY = "correct it, or delete it and name each model again: torchkiln download --model NAME"

Kind = Literal["model", "dataset"]


class HubRepository(Model):
    """A model or a data set, at one commit."""

    kind: Kind
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")]
    commit: Annotated[str, Field(pattern="^[0-9a-f]{40}$")]
    include: tuple[str, ...] = ()

    @property
    def folder(self) -> str:
        """Return the name of its folder in the cache."""
        return f"{self.kind}s--{self.name.replace('/', '--')}"

    def files_in(self, hub: Path) -> Path:
        return hub / self.folder / "snapshots" / self.commit

    def main_in(self, hub: Path) -> Path:
        """Return the file that says which commit a program gets offline, if it names no revision."""
        return hub / self.folder / "refs/main"

    def unfinished_mark(self, hub: Path) -> Path:
        """Return the file that exists from the start of its download until the end."""
        return hub / self.folder / _UNFINISHED

    def commit_served_by(self, hub: Path) -> str:
        with suppress(FileNotFoundError):
            return self.main_in(hub).read_text().strip()
        return ""


class HubLock(Record):
    repositories: tuple[HubRepository, ...]


def hub_cache(project: Project) -> Path:
    """Return the folder that programs load models from. One that the user has named wins."""
    named = project.settings.env.get("HF_HUB_CACHE") or os.environ.get("HF_HUB_CACHE")
    return Path(named).expanduser().absolute() if named else project.settings.models_dir / "hub"


def hub_lock_path(project: Project) -> Path:
    return project.settings.envs_dir / "models.json"


def locked_repositories(project: Project) -> tuple[HubRepository, ...]:
    if not (path := hub_lock_path(project)).exists():
        return ()
    return parse_record(HubLock, read_text(path, project.label(path)), project.label(path), _REMEDY).repositories


def lock_repository(project: Project, new: HubRepository) -> None:
    """Write a repository into the project's lock, in place of its earlier commit."""
    with project.cache.lock_path(hub_lock_path(project)):
        locked = {each.folder: each for each in locked_repositories(project)}
        if (old := locked.get(new.folder)) and old.commit != new.commit:
            project.reporter.note(f"the lock of {new.name} moves from commit {old.commit[:12]} to {new.commit[:12]}")
        if old and old.include and new.include:  # the files that were taken before are still wanted
            new = new.model_copy(update={"include": tuple(dict.fromkeys([*old.include, *new.include]))})
        repositories = tuple(each for _, each in sorted((locked | {new.folder: new}).items()))
        write_atomic(hub_lock_path(project), HubLock(repositories=repositories).to_json())


def require_locked_models(project: Project) -> None:
    """Refuse a job that would load another commit than the lock's. Projects share one cache."""
    for each in locked_repositories(project):
        if not (served := each.commit_served_by(hub_cache(project))):
            project.reporter.warn(f"{each.name} is locked, and is not in the cache; fetch it: torchkiln download")
        elif served != each.commit:
            message = f"the cache has {each.name} at commit {served[:12]}, and the project's lock at {each.commit[:12]}"
            raise InputError(message, f"`torchkiln download` restores that, and --{each.kind} {each.name} locks anew")


def tell_about_models(project: Project, site: Site) -> None:
    reporter, models = project.reporter, hub_cache(project)
    is_filled = any((folder / MODELS_MARKER).exists() for folder in (models, models.parent))
    if is_filled and "HF_HUB_OFFLINE" not in os.environ:
        reporter.note(f"the job uses the models in {models}, offline; HF_HUB_OFFLINE=0 lets it connect")
    elif site.offline:
        reporter.note(
            f"the nodes of {site.title} have no internet, so fetch models first: torchkiln download --model NAME"
        )
    for name in incomplete_models(models):
        finish = f"torchkiln download --model {name}"
        reporter.warn(f"the model {name} is incomplete, so it cannot be loaded offline; finish it: {finish}")


def incomplete_models(hub: Path) -> list[str]:
    """Return the models whose download was cut short, by us or by another program."""
    names = []
    for folder in sorted(hub.glob("models--*")):
        parts = folder.glob("blobs/*.incomplete")
        if (folder / _UNFINISHED).exists() or any(
            not part.with_name(part.name.partition(".")[0]).exists() for part in parts
        ):
            names.append(folder.name.removeprefix("models--").replace("--", "/"))
    return names
