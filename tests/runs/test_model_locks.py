"""`download`, with a loopback stand-in for the hub, since only there can a model get a new commit."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.slurm import with_pretend_slurm

pytestmark = pytest.mark.slow
FIRST, SECOND = "1" * 40, "2" * 40
LOAD = """
import os
hub = os.environ["HF_HUB_CACHE"] + "/models--lab--net"
open("loaded", "w").write(open(f"{hub}/snapshots/{open(hub + '/refs/main').read()}/config.json").read())
"""


class Hub(BaseHTTPRequestHandler):
    """Every repository has one file, which holds the commit."""

    def do_GET(self):
        commit = next((each for each in (FIRST, SECOND) if each in self.path), self.server.main)
        body = commit.encode()
        if "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": "config.json", "size": 40, "oid": commit}]).encode()
        elif self.path.startswith("/api/"):
            body = json.dumps({"id": "lab/any", "sha": commit, "siblings": [{"rfilename": "config.json"}]}).encode()
        self.send_response(200)
        headers = {"Content-Length": len(body), "X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(author, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.main = FIRST
        author.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_the_locked_commits_are_fetched_and_a_replay_gets_those_of_its_run(author, hub, tmp_path):
    assert "which model" in author("download", code=1).stderr
    author("download", "--model", "lab/net", "--dataset", "lab/texts")
    hub.main = SECOND
    shutil.rmtree(tmp_path / "hf")
    fetched = author.json("download")
    assert [each["commit"] for each in fetched["models"] + fetched["datasets"]] == [FIRST, FIRST]
    run = author.record("--writes", "loaded", "--", "python", "-c", LOAD)
    assert author.json("runs", run)["runs"][0]["models"] == {"lab/net": FIRST, "lab/texts": FIRST}

    lock = (author.folder / "envs/models.json").read_text()
    shutil.rmtree(tmp_path / "hf")
    assert "moves from commit 111" in author("download", "--model", "lab/net").stderr
    assert "the same in 1 file" in author("replay", run).stdout
    assert (tmp_path / "hf/hub/models--lab--net/refs/main").read_text() == SECOND

    author.write("envs/models.json", lock)
    assert "the cache has lab/net at commit 222" in with_pretend_slurm(author)("submit", "--", "true", code=2).stderr
