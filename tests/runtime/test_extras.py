"""`--with`, against a loopback index that the project's spec names."""

import hashlib
import os
import re
import time
from pathlib import Path

import pytest

from tests.support.user import User
from tests.support.wheels import wheel

pytestmark = pytest.mark.slow


@pytest.fixture
def trier(tiny, tmp_path, server):
    user = tiny(tmp_path / "project")
    server.missing = 404
    user.write("requirements.txt", f"--extra-index-url {server.url}/simple\ntorch==2.5.1\nipykernel\n")
    for made in (
        wheel("addon", "1.0", requires=["torch>=2", "leaf"]),
        wheel("addon", "2.0", requires=["torch>=99"]),
        wheel("leaf", "1.0"),
        wheel("torch", "99"),
    ):
        server.publish("/simple", *made)
    return user


def test_a_package_is_added_for_one_command_and_recorded(trier, server, tmp_path):
    before = trier.snapshot("envs")
    code = "import addon, leaf, torch; print(addon.__file__, torch.__version__)"
    done = trier("run", "--with", "addon", "--record", "--", "python", "-c", code)
    assert "with addon 1.0, leaf 1.0" in done.stderr
    assert done.stdout.endswith(" 2.5.1+cpu\n")
    assert trier.snapshot("envs") == before
    trier("run", "--", "sh", "-c", 'python -c "import addon" 2>/dev/null', code=1)

    server.requests.clear()
    on_a_node = {"SLURM_JOB_ID": "1", "SLURMD_NODENAME": "n"}
    in_a_shell = trier("shell", "--image=cpu~0", "--with=addon", "--", "python", "-c", code, **on_a_node)
    assert (in_a_shell.stdout, server.requests) == (done.stdout, [])

    [run] = trier.json("runs", trier.json("runs")["runs"][0]["id"])["runs"]
    addon = run["extras"][0]
    assert addon["sha256"] == hashlib.sha256(server.files[f"/simple/{addon['file']}"]).hexdigest()
    trier("archive", run["id"], "--output", tmp_path / "paper.tar")
    assert "archive-" in User(tmp_path / "reviewer")("replay", "--trust", "../paper.tar").stdout


def test_a_dry_run_prints_a_command_that_has_the_package(trier):
    for command in ("run", "shell"):
        line = trier(command, "--dry-run", "--with=leaf", "--", "python", "-c", "import leaf; print('found')").stdout
        on_this_host = re.sub(r"^srun .*? bash -c", "bash -c", line)
        assert trier.shell("bash", "-s", stdin=on_this_host).stdout == "found\n"


def test_the_versions_follow_the_mirror_and_are_looked_up_again_after_a_day(trier, server, tmp_path):
    trier.write("requirements.txt", "torch==2.5.1\nipykernel\n")
    server.publish("/one", *wheel("fresh", "1.0"))
    server.publish("/other", *wheel("fresh", "2.0"))

    def said(mirror):
        return trier("run", "--with=fresh", "--", "true", UV_DEFAULT_INDEX=f"{server.url}/{mirror}").stderr

    def let_a_day_pass():
        for note in Path(os.environ["TORCHKILN_CACHE"]).glob("notes/*.json"):
            if b'"fresh"' in note.read_bytes():
                os.utime(note, (0, time.time() - 25 * 3600))

    assert "with fresh 1.0" in said("one")
    assert "with fresh 2.0" in said("other")
    server.publish("/one", *wheel("fresh", "3.0"))
    assert "with fresh 1.0" in said("one")
    let_a_day_pass()
    assert "with fresh 3.0" in said("one")
    let_a_day_pass()
    server.login = "nobody:knows"
    assert re.search("(?s)versions of an earlier call.*with fresh 3.0", said("one"))


def test_a_conflict_is_explained(trier):
    said = trier("run", "--with", "addon==2.0", "--", "true", code=2).stderr
    assert "torch>=99" in said
    assert "torchkiln add addon" in said
    assert "a name and a version" in trier("run", "--with", "./folder", "--", "true", code=2).stderr
