"""A loopback server through which uv reads the spec's own indexes and their files.

uv then never holds a credential, a refusal is judged by our rules, and a file that uv needs whole goes into the cache
that builds use, so that it is fetched only once.
"""

import secrets
import shutil
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torchkiln.lock.solve.local_index import page_text
from torchkiln.net.downloads import Artifact, fetch
from torchkiln.net.index import Link
from torchkiln.project.model import Project
from torchkiln.system.errors import KilnError
from torchkiln.system.tasks import Stopped

_LARGEST_EXCERPT = 4 << 20


class IndexRelay:
    def __init__(self, project: Project, listing: Callable[[str], list[Link]], address: str) -> None:
        self.project, self.listing, self.address = project, listing, address
        self.links: dict[str, Link] = {}
        self.failures: list[KilnError | OSError] = []
        self.excerpts: dict[tuple[str, str, str], tuple[int, dict[str, str], bytes]] = {}
        """uv runs several times for one lock, and asks for the same small parts of the same wheels each time."""
        self._files: dict[str, Path] = {}
        self._guards: dict[str, threading.Lock] = {}

    def relayed(self, link: Link) -> Link:
        """Return the link that uv is to follow in place of this one."""
        self.links[key := secrets.token_hex(8)] = link
        return replace(link, url=f"{self.address}/files/{key}/{quote(link.filename)}")

    def download(self, link: Link, sha256: str = "") -> Path:
        """Return the file in the download cache. Its folder is named after its sha256."""
        link = self.links.get(link.url.split("/")[-2], link) if link.url.startswith(self.address) else link
        with self._guards.setdefault(link.url, threading.Lock()):
            if link.url not in self._files:
                artifact = Artifact(link.filename, link.sha256 or sha256, partial(str, link.url), "by its index")
                label = f"Downloading {link.filename}"
                [self._files[link.url]] = fetch(self.project.http, self.project.cache, [artifact], label)
        return self._files[link.url]

    def finish_downloads(self) -> bool:
        """Wait for the downloads that uv has given up on, and return whether there were any."""
        running = [guard for guard in list(self._guards.values()) if guard.locked()]
        for guard in running:
            with guard:
                pass
        return bool(running)


@contextmanager
def relaying(project: Project, listing: Callable[[str], list[Link]]) -> Iterator[IndexRelay]:
    """Yield a running relay. `listing` gives the files of a package, or none if uv is to look elsewhere."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        # Other users of a login node can reach the port, but cannot guess the path.
        relay = IndexRelay(project, listing, f"http://127.0.0.1:{server.server_port}/{secrets.token_hex(16)}")
        server.RequestHandlerClass = partial(_Handler, relay)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield relay
        finally:
            server.shutdown()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # uv connects many times at once, and a connection that is dropped waits a second


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, relay: IndexRelay, *connection: Any) -> None:
        self.relay = relay
        with suppress(ConnectionError, Stopped):  # uv hangs up as soon as it has read enough
            super().__init__(*connection)

    def do_GET(self) -> None:
        try:
            match self.path.split("/")[1:]:
                case [secret, "simple", name, ""] if self.relay.address.endswith(f"/{secret}"):
                    links = self.relay.listing(name)
                    self._send(200 if links else 404, page_text(map(self.relay.relayed, links)).encode())
                case [_, "files", key, filename] if key in self.relay.links:
                    self._send_file(self.relay.links[key], metadata=filename.endswith(".metadata"))
                case _:
                    self._send(404)
        except ConnectionError:
            raise
        except (KilnError, OSError) as error:
            self.relay.failures.append(error)
            self._send(400)

    do_HEAD = do_GET

    def _send_file(self, link: Link, *, metadata: bool) -> None:
        http, wanted = self.relay.project.http, self.headers["Range"]
        url = f"{link.url}.metadata" if metadata else link.url
        if known := self.relay.excerpts.get(key := (self.command, url, wanted)):
            self._send_excerpt(key, *known)
        elif metadata:
            response = http.get(url)
            self._send_excerpt(
                key, response.status_code, {"Content-Length": str(len(response.content))}, response.content
            )
        elif self.command == "HEAD":
            self._send_excerpt(key, 200, _passed_on(http.head(url)), b"")
        elif wanted:
            with http.get(url, stream=True, headers={"Range": wanted}) as response:
                self._send_excerpt(
                    key, response.status_code, _passed_on(response.headers), response.raw.read(_LARGEST_EXCERPT)
                )
                shutil.copyfileobj(response.raw, self.wfile)
        else:
            path = self.relay.download(link)
            self._start(200, {"Content-Length": str(path.stat().st_size)})
            with path.open("rb") as file:
                shutil.copyfileobj(file, self.wfile)

    def _send_excerpt(self, key: tuple[str, str, str], status: int, headers: dict[str, str], body: bytes) -> None:
        is_whole = headers.get("Content-Length") == str(len(body)) or self.command == "HEAD"
        if status < 300 and headers and is_whole:
            self.relay.excerpts[key] = status, headers, body
        self._start(status, headers, caching="no-cache")  # so uv keeps the metadata, for its later runs offline
        self.wfile.write(body)

    def _send(self, status: int, body: bytes = b"") -> None:
        self._start(status, {"Content-Type": "text/html", "Content-Length": str(len(body))})
        self.wfile.write(body)

    def _start(self, status: int, headers: dict[str, str], caching: str = "no-store") -> None:
        self.send_response(status)
        for name, value in {**headers, "Cache-Control": caching}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: headers[name] for name in ("Accept-Ranges", "Content-Length", "Content-Range") if name in headers}
