"""The values that Tab offers after an option. Invoke itself offers the commands and the options."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from torchkiln.catalog.flavors import FLAVORS
from torchkiln.catalog.platforms import PLATFORMS
from torchkiln.image.store import OUTPUTS, build_names
from torchkiln.project.model import Project
from torchkiln.project.root import find_root
from torchkiln.project.settings import COMPRESSIONS, SOURCES, load_settings
from torchkiln.project.sites import load_sites
from torchkiln.system.errors import KilnError
from torchkiln.system.reporter import Reporter

_TAKE_IMAGES = ("inspect", "verify", "diff", "compare", "push")


def values_after(words: Sequence[str]) -> list[str] | None:
    """Return the values that may follow these arguments. The last may be half typed; the shell narrows the choice."""
    if not words or words[-1] == "--" or "--" in words[:-1]:
        return [] if words else None
    flag = words[-1] if words[-1].startswith("-") else "".join(words[-2:-1])
    with suppress(KilnError):
        root = find_root(Path.cwd(), may_start_a_project=False)
        project = Project(root, load_settings(root, os.environ), Reporter())
        choices = {
            "--image": build_names(project),
            "--flavor": ["auto", *FLAVORS],
            "--site": load_sites(project) if flag == "--site" else (),
            "--platform": [platform.name for platform in PLATFORMS],
            "--source": SOURCES,
            "--compress": COMPRESSIONS,
            "--format": OUTPUTS if words[0] == "build" else ("table", "markdown", "csv", "json"),
        }
        if flag in choices:
            return list(choices[flag])
        if words[0] in _TAKE_IMAGES and not words[-1].startswith("-"):
            return build_names(project)
    return None
