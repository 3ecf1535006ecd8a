"""The image, lock, wrappers and job record that release 0.2.0 makes keep working with today's torchkiln."""

import sys
import zipfile

import pytest

from tests.support.released import RELEASED
from tests.support.slurm import with_pretend_slurm
from tests.support.user import User

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

VERSION = ("-c", "import torch; print(torch.__version__)")


@pytest.fixture
def old(user, tmp_path):
    """That release, in the same folder as `user`."""
    with zipfile.ZipFile(RELEASED / "torchkiln-0.2.0-py3-none-any.whl") as wheel:
        wheel.extractall(tmp_path / "site")
    released = User(user.folder, **with_pretend_slurm(user).env)
    start = f"import sys; sys.path.insert(0, {str(tmp_path / 'site')!r}); from torchkiln.__main__ import main; main()"
    released.program = [sys.executable, "-c", start]
    assert released("--version").stdout == "torchkiln 0.2.0\n"
    return released


def test_what_it_made_still_works(user, old):
    user.write("requirements.txt", "torch==2.5.1\n")
    old("build", "--flavor", "cpu", "--no-check")
    old("wrap", "--output", ".kiln")
    job = old.json("submit", "--no-check", "--", "python", *VERSION)

    assert user.json("lock", "--flavor", "cpu")["locks"][0]["status"] == "up to date"
    assert user.json("inspect", "cpu") == old.json("inspect", "cpu")
    assert user.json("verify", "cpu")["same"]
    assert user("run", "--", "python", *VERSION).stdout == "2.5.1+cpu\n"

    # Its wrappers follow today's rebuild, and its queued job keeps the build that it named.
    user.write("requirements.txt", "torch==2.4.1\n")
    user("build", "--flavor", "cpu", "--no-check")
    assert user.shell(".kiln/bin/python", *VERSION).stdout == "2.4.1+cpu\n"
    user.write("../slurm/queue", "1|PENDING|None\n")
    user("clean", "--builds", TORCHKILN_CACHE="../own-cache")
    user.write("../slurm/queue", "")
    user.shell("sh", "-c", f"bash {job['script']} >{job['log']}", SLURM_JOB_ID="1")
    assert "2.5.1+cpu" in user("logs").stdout
    assert user.json("jobs")["jobs"][0].items() >= old.json("jobs")["jobs"][0].items()
    assert user.json("jobs")["jobs"][0]["state"] == "COMPLETED"


def test_its_lock_of_format_2_is_still_fresh(user, old):
    user.write("requirements.txt", "torch\n")
    arm = ("lock", "--flavor=cu130", "--platform=linux-aarch64", "--source=pypi")
    old(*arm)
    before = user.snapshot("envs")
    assert user.read_lock("cu130-aarch64").record.format == 2
    assert user.json(*arm)["locks"][0]["status"] == "up to date"
    assert user.snapshot("envs") == before
