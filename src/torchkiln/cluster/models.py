"""The state of the Hugging Face cache that jobs use. This file needs none of the hub's own library."""

from pathlib import Path

MODELS_MARKER = ".torchkiln"
"""This file marks a Hugging Face cache that `download` has filled. start.sh looks for it too."""


def unfinished_mark(home: Path, name: str) -> Path:
    """Return the file that exists from the start of a model's download until its end."""
    return home / "hub" / f"models--{name.replace('/', '--')}" / ".torchkiln-unfinished"


def incomplete_models(home: Path) -> list[str]:
    """Return the models whose download was cut short, by us or by another program."""
    names = []
    for folder in sorted(home.glob("hub/models--*")):
        name = folder.name.removeprefix("models--").replace("--", "/")
        parts = folder.glob("blobs/*.incomplete")
        if unfinished_mark(home, name).exists() or any(
            not part.with_name(part.name.partition(".")[0]).exists() for part in parts
        ):
            names.append(name)
    return names
