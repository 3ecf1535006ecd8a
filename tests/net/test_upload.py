"""`push` against a registry that is busy, or that drops a request."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import pytest
import urllib3.util.retry

from torchkiln.net import registry
from torchkiln.net.registry import Reference
from torchkiln.net.upload import Uploader
from torchkiln.net.urls import origin_of
from torchkiln.system.errors import Unavailable


class Registry(BaseHTTPRequestHandler):
    """It answers each kind of request with that kind's faults first."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        kind = self.command if self.command != "PUT" else "manifest" if "manifests" in self.path else "blob"
        faults = self.server.faults.get(kind)
        status = faults.pop(0) if faults else 404 if kind == "HEAD" else 201
        if status == 201:
            self.server.received[kind] = body
        if status != "drop":
            self.send_response(status)
            for name, value in {"Location": "/upload", "Retry-After": 7, "Content-Length": 0}.items():
                self.send_header(name, value)
            self.end_headers()

    do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def push(project, monkeypatch):
    def pushed(**faults):
        server.faults, server.received, waits = faults, {}, []
        monkeypatch.setattr(urllib3.util.retry.time, "sleep", waits.append)
        uploader = Uploader(project.http, Reference.parse(f"127.0.0.1:{server.server_port}/lab/image:1"))
        assert not uploader.has_blob("sha256:0")
        uploader.send_blob("sha256:0", 4, lambda: [b"da", b"ta"])
        uploader.send_manifest("application/json", b"{}")
        assert server.received == {"POST": b"", "blob": b"data", "manifest": b"{}"}
        return waits

    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield pushed
        server.shutdown()


@pytest.mark.parametrize("kind", ["HEAD", "POST", "blob", "manifest"])
@pytest.mark.parametrize("fault", [429, 500, "drop"])
def test_it_waits_as_the_registry_asks_and_tries_again(push, kind, fault):
    assert push(**{kind: [fault]}) == ([] if fault == "drop" else [7])


def test_an_upload_that_was_discarded_is_opened_again(push):
    assert push(blob=["drop", 404]) == []


@pytest.mark.parametrize(("fault", "hint"), [(503, "busy or down"), ("drop", "not sent twice"), (403, "log in")])
def test_a_lasting_fault_has_its_own_hint(push, fault, hint):
    with pytest.raises(Unavailable) as raised:
        push(POST=[fault] * 9)
    assert hint in raised.value.hint


class GuardedRegistry(Registry):
    """It gives a token for an identity token, wants that token, and redirects each GET once."""

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.logins.add(login := self.headers.get("Authorization"))
        wanted = {"grant_type": "refresh_token", "refresh_token": "me", "service": "lab", "scope": "repository:a:push"}
        if self.path == "/token" and wanted.items() < dict(parse_qsl(body)).items():
            status, text = 200, b'{"refresh_token": "me", "access_token": "good"}'
        else:
            status, text = 401 if login != "Bearer good" else 307 if "/blobs/" in self.path else 200, b""
        realm = f"http://127.0.0.1:{self.server.server_port}/token"
        self.send_response(status)
        self.send_header("WWW-Authenticate", f'Bearer realm="{realm}",service="lab",scope="repository:a:push"')
        self.send_header("Location", "/stored")
        self.send_header("Content-Length", len(text))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_HEAD = do_POST = do_PUT = answer


def test_an_identity_token_is_exchanged_and_netrc_is_left_out(project, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), GuardedRegistry) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.logins, host = set(), f"127.0.0.1:{server.server_port}"
        (tmp_path / "netrc").write_text("default login anonymous password private")
        (tmp_path / "auth.json").write_text(json.dumps({"auths": {host: {"auth": "MDo=", "identitytoken": "me"}}}))
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "auth.json"))
        reference = Reference.parse(f"{host}/a:1")
        Uploader(project.http, reference).send_manifest("application/json", b"{}")
        assert registry.Registry(project.http, reference).get("blobs/sha256:0").url.endswith("/stored")
        server.shutdown()
    assert server.logins == {None, "Bearer good"}


def test_a_registry_is_the_same_with_its_default_port():
    others = ["https://Lab.test/up", "https://lab.test:8443/up", "http://lab.test:443/up", "https://s3.lab.test/up"]
    assert [origin_of(url) == origin_of("https://lab.test:443/v2") for url in others] == [True, False, False, False]
