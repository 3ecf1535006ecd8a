import hashlib
import socket

import pytest

from torchkiln.net.downloads import Artifact, fetch
from torchkiln.net.index import project_links
from torchkiln.net.mirrors import default_pip_index, find_mirrors
from torchkiln.system.errors import InputError, Unavailable
from torchkiln.system.tasks import in_parallel

CONTENT = bytes(range(256)) * 64


@pytest.fixture
def artifact(server):
    server.files["/a.whl"] = CONTENT
    return Artifact("a.whl", hashlib.sha256(CONTENT).hexdigest(), lambda: f"{server.url}/a.whl", "lock:3")


@pytest.mark.parametrize("faults", [[429], [503, 503], ["cut"], ["altered"]])
def test_a_passing_fault_is_retried(project, server, artifact, faults):
    server.faults["/a.whl"] = faults
    assert fetch(project.http, project.cache, [artifact], "")[0].read_bytes() == CONTENT


def test_a_page_that_is_cut_is_asked_for_again(project, server):
    server.publish("/simple", "a-1-py3-none-any.whl", b"")
    server.faults["/simple/a/"] = ["cut", "cut"]
    assert [link.filename for link in project_links(project.http, f"{server.url}/simple", "a")] == [
        "a-1-py3-none-any.whl"
    ]


def test_wrong_bytes_never_reach_the_cache(project, server, artifact):
    server.files["/a.whl"] = b"something else"
    with pytest.raises(InputError, match=r"a.whl does not have the sha256 that is locked for it \(lock:3\)"):
        fetch(project.http, project.cache, [artifact], "")
    assert not list(project.settings.cache.rglob("*.whl"))


def test_the_cache_is_used_and_checked(project, server, artifact):
    [path] = fetch(project.http, project.cache, [artifact], "")
    assert fetch(project.http, project.cache, [artifact], "", offline=True) == [path]
    assert len(server.requests) == 1
    path.write_bytes(b"damaged")
    with pytest.raises(Unavailable, match=r"the cache lacks 1 of the files: a\.whl"):
        fetch(project.http, project.cache, [artifact], "", offline=True)
    assert fetch(project.http, project.cache, [artifact], "")[0].read_bytes() == CONTENT


def test_a_host_that_never_answers_is_given_up(project, monkeypatch):
    monkeypatch.setattr("torchkiln.net.http._DEADLINE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(Unavailable, match="timed out"):
        project_links(project.http, f"http://127.0.0.1:{silent.getsockname()[1]}", "torch", fail_fast=True)


def test_a_mirror_can_be_a_folder(project, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/index.html").write_text('<a href="../torch-1%2Bcpu-py3-none-any.whl#sha256=ab">x</a>')
    [link] = project_links(project.http, tmp_path.as_uri(), "torch")
    assert (link.filename, link.sha256) == ("torch-1+cpu-py3-none-any.whl", "ab")
    assert project_links(project.http, tmp_path.as_uri(), "other") == []


def test_mirrors_come_from_the_usual_settings(tmp_path):
    environ = {"HOME": str(tmp_path), "PIP_CONFIG_FILE": str(tmp_path / "pip.conf")}
    (tmp_path / ".condarc").write_text("channel_alias: https://conda.example/\nchannels: [other]\n")
    (tmp_path / "pip.conf").write_text("[global]\nindex_url = https://pip.example/simple/\nproxy = http://p.example\n")
    mirrors = find_mirrors(environ)
    assert (mirrors.conda_alias, mirrors.pip_index) == ("https://conda.example", "https://pip.example/simple")
    assert mirrors.network_variables["https_proxy"] == "http://p.example"
    assert find_mirrors(environ | {"PIP_INDEX_URL": default_pip_index()}).pip_index == default_pip_index()


def test_other_options_do_not_reach_the_solvers(project, monkeypatch):
    for name in ("PIP_FIND_LINKS", "UV_EXTRA_INDEX_URL", "CONDA_CHANNELS", "PYTHONPATH"):
        monkeypatch.setenv(name, "leak")
    assert "leak" not in project.mirrors.tool_environment().values()


def test_a_cut_download_goes_on_where_it_stopped(project, server, artifact):
    server.ranges, server.cut_after = True, len(CONTENT) // 10
    assert fetch(project.http, project.cache, [artifact], "")[0].read_bytes() == CONTENT
    assert server.sent["/a.whl"] == len(CONTENT)


@pytest.mark.parametrize("damaged", [False, True])
def test_the_next_run_uses_what_a_failed_one_fetched(project, server, artifact, damaged):
    server.ranges, server.faults["/a.whl"] = True, ["cut", 404]
    with pytest.raises(Unavailable, match="HTTP 404"):
        fetch(project.http, project.cache, [artifact], "")
    if damaged:
        next(project.settings.cache.rglob("*.part")).write_bytes(b"rot" * len(CONTENT))
    assert fetch(project.http, project.cache, [artifact], "")[0].read_bytes() == CONTENT
    assert server.sent["/a.whl"] == len(CONTENT) * (1.5 if damaged else 1)


def test_a_server_that_always_cuts_and_takes_no_range_is_given_up(project, server, artifact):
    server.cut_after = 100
    with pytest.raises(Unavailable, match="the connection broke"):
        fetch(project.http, project.cache, [artifact], "")


def test_runs_at_once_fetch_a_file_once(project, server, artifact):
    in_parallel([lambda: fetch(project.http, project.cache, [artifact], "")] * 4)
    assert server.sent["/a.whl"] == len(CONTENT)


def test_a_wait_says_what_it_is_for(project, server, artifact, monkeypatch, caplog):
    monkeypatch.setattr("torchkiln.system.waiting.PATIENCE_SECONDS", 0.1)
    monkeypatch.setattr("torchkiln.net.http.PATIENCE_SECONDS", 0.1)
    server.faults["/a.whl"], server.retry_after = [429], 1
    fetch(project.http, project.cache, [artifact], "")
    host = server.url.removeprefix("http://")
    assert caplog.messages == [f"waiting 1 s, as {host} asks with HTTP 429", f"waiting for {host} to answer"]
