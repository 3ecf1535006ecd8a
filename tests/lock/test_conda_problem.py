"""conda-lock solves among the packages that rattler has picked."""

import json

import pytest

from tests.support.wheels import conda_package
from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.conda.channels import Channels, virtual_packages
from torchkiln.lock.solve import conda_problem
from torchkiln.spec.model import Address
from torchkiln.system.text import Origin

pytestmark = pytest.mark.slow


@pytest.fixture
def solve(project, server, monkeypatch):
    """Return the lock of two made-up channels, and how conda-lock was to read the channels at each of its runs."""
    server.missing, schemes, run = 404, [], conda_problem._run_conda_lock
    server.publish_channel("lab", *(conda_package("own", version, ["shared"]) for version in "12"))
    server.publish_channel("all", conda_package("shared", "1"), conda_package("pip", "1"))

    def noting(*given):
        schemes.append(given[-2][0].partition(":")[0])
        return run(*given)

    def solved():
        channels = Channels(
            project, [Address("channel", f"{server.url}/{name}", Origin("")) for name in ("lab", "all")]
        )
        virtual = virtual_packages(DEFAULT_PLATFORM, "2.28", None)
        return conda_problem.CondaProblem(project, channels, ["own"], virtual).solve(), schemes

    monkeypatch.setattr(conda_problem, "_run_conda_lock", noting)
    monkeypatch.setattr(conda_problem, "memoize_on_disk", lambda project, question, answer: answer())
    return solved


def test_the_excerpts_give_the_lock_that_the_whole_channels_do(solve, server, monkeypatch):
    text, schemes = solve()
    assert schemes == ["file"]
    assert f"url: {server.url}/lab/linux-64/own-2-0.tar.bz2" in text
    monkeypatch.setattr(Channels, "write_excerpts", lambda *_: [])
    assert solve() == (text, ["file", "http"])


def test_the_whole_channels_are_read_if_conda_lock_fails_on_the_excerpts(solve, monkeypatch, tmp_path):
    monkeypatch.setattr(Channels, "write_excerpts", lambda *_: [(tmp_path / "gone").as_uri()] * 2)
    text, schemes = solve()
    assert ("own-2-0.tar.bz2" in text, schemes) == (True, ["file", "http"])


def test_a_channel_that_keeps_its_packages_elsewhere_is_read_whole(solve, server):
    listing = json.loads(server.files["/lab/linux-64/repodata.json"]) | {"repodata_version": 2}
    listing["info"]["base_url"] = f"{server.url}/store/linux-64"
    server.files["/lab/linux-64/repodata.json"] = json.dumps(listing).encode()
    assert solve()[1] == ["http"]


def test_conda_lock_reads_the_whole_channels_if_a_spec_is_held_back(solve, server):
    server.publish_channel("lab", conda_package("own", "1", ["shared"]), conda_package("own", "2", ["shared >1"]))
    text, schemes = solve()
    assert ("own-1-0.tar.bz2" in text, schemes) == (True, ["http"])
