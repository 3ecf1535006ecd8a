"""The first release, as a program that tests can run beside today's."""

import sys
import zipfile

from tests.support.user import REPOSITORY, User

RELEASED = REPOSITORY / "tests/released"


def released_user(folder, site_packages, **env):
    """Return a user whose torchkiln is the wheel of commit e44e291, unpacked into `site_packages`."""
    with zipfile.ZipFile(RELEASED / "torchkiln-0.1.0-py3-none-any.whl") as wheel:
        wheel.extractall(site_packages)
    user = User(folder, **env)
    start = f"import sys; sys.path.insert(0, {str(site_packages)!r}); from torchkiln.cli.program import main; main()"
    user.program = [sys.executable, "-c", start]
    return user
