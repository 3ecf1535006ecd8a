"""A disk whose files can share their blocks."""

import subprocess
from contextlib import contextmanager

from tests.support.containers import require


@contextmanager
def xfs(folder, gigabytes):
    """Mount a new XFS at `folder`, from a sparse file beside it."""
    require("mkfs.xfs")
    folder.mkdir()
    with (backing := folder.with_suffix(".xfs")).open("wb") as file:
        file.truncate(gigabytes << 30)
    subprocess.run(["mkfs.xfs", "-q", "-m", "reflink=1", backing], check=True)
    subprocess.run(["mount", "-o", "loop", backing, folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", folder], check=True)
        backing.unlink()
