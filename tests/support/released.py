"""The first release, as a program that tests can run beside today's."""

import os
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

from tests.support.user import REPOSITORY, User

RELEASED = REPOSITORY / "tests/released"


def released_user(folder, site_packages, **env):
    """Return a user whose torchkiln is the wheel of commit e44e291, unpacked into `site_packages`."""
    with zipfile.ZipFile(RELEASED / "torchkiln-0.1.0-py3-none-any.whl") as wheel:
        wheel.extractall(site_packages)
    # It locks a cache in another way than today's torchkiln, so the two share only their downloads.
    shared = Path(os.environ["TORCHKILN_CACHE"])
    cache = shared.with_name("first-release")
    for each in (cache, shared / "downloads"):
        each.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (cache / "downloads").symlink_to(shared / "downloads")
    user = User(folder, TORCHKILN_CACHE=cache, **env)
    start = f"import sys; sys.path.insert(0, {str(site_packages)!r}); from torchkiln.cli.program import main; main()"
    user.program = [sys.executable, "-c", start]
    return user
