"""Packages and other people's images are data. Neither writes outside the build, nor reads the caller's variables."""

import secrets

import pytest

from tests.support.user import User
from tests.support.wheels import conda_package, wheel

pytestmark = [pytest.mark.slow, pytest.mark.thorough]


def test_links_in_a_package_and_variables_in_a_strangers_lock(user, server, tmp_path):
    secret = secrets.token_hex()
    outside = user.write(tmp_path / "outside/private.py", f"KEY = {secret!r}").parent
    site = "lib/python3.11/site-packages"
    links = {"share/torchkiln": outside, f"{site}/__pycache__": outside, f"{site}/stolen.py": outside / "private.py"}
    server.missing = 404
    server.publish_channel("lab", conda_package("linked", "1.0", ["python"], links | {f"{site}/own.py": ""}))
    server.publish("/hush", *wheel("runtime", "1.0"))
    pip = f"['--extra-index-url {server.url}/${{TOKEN}}', runtime]"
    user.write("environment.yml", f"channels: [{server.url}/lab]\ndependencies: [python=3.11, linked, pip: {pip}]")
    user("build", "--flavor", "cpu", "--no-check", TOKEN="hush")
    assert [path.name for path in outside.iterdir()] == ["private.py"]
    user("run", "--image", "cpu", "--", "grep", "-rl", secret, f"/opt/env/{site}", code=1)

    stranger, image = User(tmp_path / "stranger", **user.env, TOKEN="hush"), user.folder / "out/cpu.sif"
    asked = len(server.requests)
    said = stranger("verify", image, code=2).stderr
    assert f"send your variable TOKEN to {server.url}/${{TOKEN}}" in said
    assert len(server.requests) == asked
    assert stranger.json("verify", image, "--trust")["same"]
