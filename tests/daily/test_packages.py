"""Changing packages, and asking about them."""

import json

import pytest

from tests.support.user import conda_side, pip_side
from tests.support.wheels import wheel

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

SPEC = "torch==2.5.1  # as on the cluster\n"


def test_adding_and_removing_refreshes_every_lock(user):
    spec = user.write("requirements.txt", SPEC)
    user("lock", "--flavor", "cpu,cu121")
    before = user.snapshot()
    assert "+six" in user("add", "six", "--dry-run").stdout
    assert "cannot be installed together" in user("add", "six", "requests==2.31.0", "idna==2.0", code=2).stderr
    assert user.snapshot() == before

    user("add", "six", "requests==2.31.0")
    user("add", "--conda", "ripgrep")
    assert spec.read_text() == SPEC + "six\nrequests==2.31.0\n"
    assert (user.folder / "torchkiln.toml").read_text() == 'conda = ["ripgrep"]\n'
    user("lock", "--check", "--flavor", "cpu,cu121")
    assert "ripgrep" in conda_side(user.read_lock("cu121"))

    offline = {"PIP_INDEX_URL": "http://127.0.0.1:9/", "UV_DEFAULT_INDEX": "http://127.0.0.1:9/"}
    [answer] = user.json("why", "IDNA", "--flavor", "cpu", **offline)["locks"]
    assert answer["chains"] == [{"file": "requirements.txt", "line": 3, "packages": ["requests", "idna"]}]
    assert "torchkiln.toml:1: ripgrep" in user("why", "ripgrep").stdout
    assert "did you mean idna?" in user("why", "idan", code=2).stderr
    assert "triton" in [each["name"] for each in user.json("diff", "cpu", "cu121")["packages"]]

    user("remove", "six", "requests", "ripgrep")
    assert spec.read_text() == SPEC
    assert not {"idna", "ripgrep"} & user.read_lock("cu121").versions.keys()


def test_one_package_moves_and_the_rest_stay(user, server):
    server.missing = 404
    for name in ("first", "second"):
        server.publish("/simple", *wheel(name, "1.0"))
    pip = f"--extra-index-url {server.url}/simple, torch==2.4.1, first, second"
    text = f"dependencies: [python=3.11, ripgrep=14.1.0, {{pip: [{pip}]}}]"
    spec = user.write("environment.yml", text)
    user.lock("cpu", "--as-of", "today")
    spec.write_text(text.replace("==2.4.1", "").replace("=14.1.0", ""))
    for name in ("first", "second"):
        server.publish("/simple", *wheel(name, "2.0"))
    old, _ = user.lock("cpu")
    for name in ("first", "ripgrep", "torch"):
        new, _ = user.lock(None, "--upgrade-package", name)
        assert [each for each, version in old.versions.items() if new.versions.get(each) != version] == [name]
        old = new
    assert pip_side(new).items() >= {"first": "2.0", "second": "1.0"}.items()
    assert "did you mean second?" in user("lock", "--upgrade-package", "secnd", code=2).stderr


def test_why_with_a_lock_that_records_no_dependencies(user):
    user.write("requirements.txt", "torch==2.5.1\nrequests==2.31.0\n")
    user("build", "--flavor", "cpu", "--no-check")
    record = json.loads((user.folder / "envs/cpu/lock.json").read_text())
    del record["needs"]
    user.write("envs/cpu/lock.json", json.dumps(record))
    assert "requirements.txt:2: requests 2.31.0 -> idna" in user("why", "idna").stdout
    assert "build it once" in user("why", "idna", code=3, TORCHKILN_CACHE=str(user.folder / "empty")).stderr


def test_a_package_joins_and_leaves_the_dev_group(user):
    spec = user.write("pyproject.toml", '[project]\nname = "mine"\ndependencies = ["torch==2.5.1"]\n')
    user.lock("cpu")
    user("add", "--group", "dev", "six")
    assert spec.read_text().endswith('[dependency-groups]\ndev = ["six"]\n')
    assert "six" in user.read_lock("cpu").versions
    user("remove", "--group", "dev", "six")
    assert "six" not in user.read_lock("cpu").versions
