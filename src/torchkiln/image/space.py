"""Refusing a build that would fill a disk, before it starts."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from rich import filesize

from torchkiln.image.plan import BuildPlan
from torchkiln.project.model import Project
from torchkiln.system.errors import ToolFailed

# What a package grows to, over the size of its archive.
_PACKED, _UNPACKED = 1.3, 2.5


def require_space(project: Project, plan: BuildPlan, downloads: int, archives: Sequence[int], packed: int) -> None:
    """Refuse a build that will not fit. `archives` has the sizes still to be packed, and `packed` that of the rest."""
    layers = sum(archives) * _PACKED
    cache, out = downloads + layers, (layers + packed) * plan.output.size_over_layers
    # As many are unpacked at a time as there are cores. Meanwhile the image may already hold what was packed before.
    working = sum(sorted(archives)[-project.jobs :]) * _UNPACKED
    here, there = _existing(project.settings.cache), _existing(plan.path)
    move_cache = "TORCHKILN_CACHE (the setting cache) moves the cache off a home quota"
    move_out = "TORCHKILN_OUT_DIR (the setting out_dir) moves the images"
    if here.stat().st_dev == there.stat().st_dev:
        needs = [(here, cache + max(working + packed, out), f"{move_cache}; {move_out}")]
    else:
        needs = [(here, cache + working, move_cache), (there, out, move_out)]
    for folder, needed, remedy in needs:
        # Some file systems report no size at all.
        if (disk := shutil.disk_usage(folder)).total and disk.free < needed:
            sizes = filesize.decimal(int(needed)), filesize.decimal(disk.free)
            message = f"this build needs about {sizes[0]} of space on the disk of {folder}, which has {sizes[1]} free"
            raise ToolFailed(message, f"`torchkiln clean` frees space; {remedy}")


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if each.exists())
