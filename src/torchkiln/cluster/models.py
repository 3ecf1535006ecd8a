"""The state of the Hugging Face cache that jobs use. This file needs none of the hub's own library."""

import os
from pathlib import Path

from torchkiln.project.model import Project

MODELS_MARKER = ".torchkiln"
"""This file marks a Hugging Face cache that `download` has filled. start.sh looks for it too."""


def hub_cache(project: Project) -> Path:
    """Return the folder that programs load models from. One that the user has named wins."""
    named = project.settings.env.get("HF_HUB_CACHE") or os.environ.get("HF_HUB_CACHE")
    return Path(named).expanduser().absolute() if named else project.settings.models_dir / "hub"


def unfinished_mark(hub: Path, name: str) -> Path:
    """Return the file that exists from the start of a model's download until its end."""
    return hub / f"models--{name.replace('/', '--')}" / ".torchkiln-unfinished"


def incomplete_models(hub: Path) -> list[str]:
    """Return the models whose download was cut short, by us or by another program."""
    names = []
    for folder in sorted(hub.glob("models--*")):
        name = folder.name.removeprefix("models--").replace("--", "/")
        parts = folder.glob("blobs/*.incomplete")
        if unfinished_mark(hub, name).exists() or any(
            not part.with_name(part.name.partition(".")[0]).exists() for part in parts
        ):
            names.append(name)
    return names
