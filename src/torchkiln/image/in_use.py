"""Finding the programs that are running in a build, on this host or in a job that torchkiln did not submit."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

USES = ".in-use"
"""Inside a Slurm job, start.sh leaves an empty file named JOB.INODE in this folder of out/."""


def user_of(build: Path, out_dir: Path, jobs: Collection[str]) -> str:
    """Return what is running in a build, or nothing. `jobs` has the ids of those that have not ended."""
    for mark in (out_dir / USES).glob(f"*.{build.stat().st_ino}"):
        if mark.stem in jobs:
            return f"job {mark.stem} runs in it"
    return next((f"process {each.name} runs in it" for each in Path("/proc").glob("[0-9]*") if _uses(each, build)), "")


def old_marks(out_dir: Path, jobs: Collection[str]) -> tuple[Path, ...]:
    return tuple(mark for mark in (out_dir / USES).glob("*.*") if mark.stem not in jobs)


def _uses(process: Path, build: Path) -> bool:
    """Return whether a process was started in a plain environment, or holds an image's file open."""
    with suppress(OSError):  # it has ended, or it is another user's
        if build.is_dir():
            return any(os.fsencode(build.resolve()) in (process / name).read_bytes() for name in ("environ", "maps"))
        for descriptor in (process / "fd").iterdir():
            # Only a file of the right kind is looked at, since one on a hung mount would never answer.
            with suppress(OSError):
                if build.suffix in descriptor.readlink().name and descriptor.samefile(build):
                    return True
    return False
