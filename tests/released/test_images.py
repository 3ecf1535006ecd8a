"""Images that the first release builds from its own lock, opened and verified by today's torchkiln."""

import shutil

import pytest

from tests.support.containers import PATH, debian_layer, write_archive
from tests.support.images import altered_copy
from tests.support.released import RELEASED, released_user
from tests.support.user import User

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

BUILD = ("build", "--flavor", "cpu", "--locked", "--no-check")
SITE = "opt/env/lib/python3.10/site-packages"


@pytest.fixture(scope="module")
def me(tmp_path_factory, torch_index):
    """Today's torchkiln, in a project where `me.old`, the first release, has built out/cpu.sif."""
    top = tmp_path_factory.mktemp("released")
    user = User(top / "my project", TORCHKILN_TORCH_INDEX=f"{torch_index.url}/whl", TORCHKILN_COMPILER="false")
    user.copy(RELEASED / "project")
    user.old = released_user(user.folder, top / "site", **user.env)
    user.old(*BUILD)
    yield user
    shutil.rmtree(top)


def test_it_is_inspected_and_runs(me):
    assert me.json("inspect", "cpu") == me.old.json("inspect", "cpu")
    assert me.python("cpu", "import torch; print(torch.__version__)") == "2.5.1+cpu"


def test_a_sound_one_verifies_by_its_files(me):
    verdict = me.json("verify", "cpu")
    assert (verdict["same"], verdict["method"], verdict["cautions"]) == (True, "files", [])


def test_each_altered_file_is_named(me, toolchain):
    altered = [
        f"{SITE}/torch/version.py",
        f"{SITE}/tqdm/__pycache__/std.cpython-310.pyc",
        "opt/env/bin/torchrun",
        "opt/env/share/torchkiln/bench/cli.py",
        "usr/bin/grep",
    ]
    with altered_copy(me, toolchain, "out/cpu.sif", "altered.sif") as root:
        for path in altered:
            (root / path).write_bytes((root / path).read_bytes() + b"#")
        (root / "usr/bin/sed").chmod(0o4755)
    named = me.json("verify", "altered.sif", code=7)["differences"]
    assert {f"/{path} differs" for path in (*altered, "usr/bin/sed")} <= set(named)
    assert len(named) <= len(altered) + 2  # bench/cli.py's bytecode no longer goes with its source


def test_an_altered_lock_is_not_believed(me, toolchain):
    with altered_copy(me, toolchain, "out/cpu.sif", "altered.sif") as root:
        lock = root / "opt/env/share/torchkiln/lock/conda-lock.yml"
        lock.write_text(lock.read_text() + "#")
    assert "/opt/env/share/torchkiln/lock" in me("verify", "altered.sif", code=7).stdout


def test_a_package_from_source_is_held_to_its_record(me, toolchain):
    me.old(*BUILD, "--name", "vendored")
    assert "mine was built from source" in me.json("verify", "vendored")["cautions"][0]
    with altered_copy(me, toolchain, "out/vendored.sif", "altered.sif") as root:
        next(root.glob("opt/env/lib/python3.*/site-packages/mine.py")).write_text("")
    [difference] = me.json("verify", "altered.sif", code=7)["differences"]
    assert difference.endswith("/mine.py differs")


def test_a_plain_environment(me):
    me.old(*BUILD, "--format", "env")
    assert me.json("verify", "cpu:env")["same"]
    me.write(f"out/cpu.env/{SITE.removeprefix('opt/env/')}/tqdm/std.py", "")
    assert me.json("verify", "cpu:env", code=7)["differences"] == [f"/{SITE}/tqdm/std.py differs"]


def test_a_docker_image(me, dockerd):
    me.old(*BUILD, "--format", "docker", DOCKER_HOST=dockerd)
    assert me.json("verify", "cpu:docker", DOCKER_HOST=dockerd)["same"]


def test_an_image_on_another_base(me, request):
    write_archive(me.folder / "base.tar", debian_layer(request.config.cache.mkdir("debian")), {"Env": [PATH]})
    shutil.copytree(me.folder / "envs/cpu", me.folder / "envs/debian")
    me.old(*BUILD, "--name", "debian", "--base", "base.tar")
    verdict = me.json("verify", "debian")
    assert verdict["same"]
    assert "the base, base.tar, was not checked" in verdict["cautions"][0]
