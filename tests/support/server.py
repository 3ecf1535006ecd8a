"""A loopback web server that can stand in for PyTorch's index, another index or a conda mirror."""

import base64
import hashlib
import json
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote


class Server:
    """Like PyTorch's index, it answers 403 for what it lacks."""

    def __init__(self, missing=403):
        self.files = {}
        self.faults = defaultdict(list)
        """For a path, what goes wrong at its next requests: a status, where 200 is nothing, "cut" or "altered"."""
        self.before_answering = lambda path: None
        self.login = None
        self.requests = []
        self.missing = missing
        self.refusal = 401
        """This is the answer to a wrong login. A path sends the client there."""
        self.ranges = False
        self.cut_after = None
        self.retry_after = 0
        self.sent = Counter()
        """This counts the bytes that were sent of each path."""
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), type("Handler", (_Handler,), {"site": self}))
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def publish(self, index, filename, content, *, hashed=True, host=None):
        """List a file on its project's page. With `host`, that other server holds the file."""
        (host or self).files[f"{index}/{filename}"] = content
        fragment = f"#sha256={hashlib.sha256(content).hexdigest()}" if hashed else ""
        href = f"{host.url if host else ''}{index}/{quote(filename)}{fragment}"
        page = f"{index}/{filename.partition('-')[0].replace('_', '-')}/"
        self.files[page] = self.files.get(page, b"") + f'<a href="{href}">{filename}</a>\n'.encode()

    def publish_channel(self, name, *packages):
        records = {}
        for record, filename, content in packages:
            self.files[f"/{name}/linux-64/{filename}"] = content
            hashes = {kind: hashlib.new(kind, content).hexdigest() for kind in ("md5", "sha256")}
            records[filename] = record | hashes | {"size": len(content)}
        for subdir, listed in (("linux-64", records), ("noarch", {})):
            repodata = {"info": {"subdir": subdir}, "packages": listed, "packages.conda": {}}
            self.files[f"/{name}/{subdir}/repodata.json"] = json.dumps(repodata).encode()


class _Handler(BaseHTTPRequestHandler):
    site = None

    def do_GET(self):
        site, path = self.site, unquote(self.path.partition("?")[0])
        site.requests.append(path)
        site.before_answering(path)
        fault = site.faults[path].pop(0) if site.faults[path] else None
        given = self.headers.get("Authorization", "").removeprefix("Basic ")

        if site.login and base64.b64decode(given).decode() != site.login and path != site.refusal:
            self._answer(302 if isinstance(site.refusal, str) else site.refusal, Location=site.refusal)
        elif isinstance(fault, int) and fault != 200:
            self._answer(fault, **{"Retry-After": site.retry_after})
        elif path not in site.files:
            self._answer(site.missing)
        else:
            body, status = site.files[path], 200
            headers = {"Content-Type": "text/html" if path.endswith(("/", ".html")) else "application/octet-stream"}
            if site.ranges:
                headers["Accept-Ranges"] = "bytes"
                if wanted := self.headers.get("Range", "").removeprefix("bytes="):
                    first, last = wanted.split("-")
                    start = int(first) if first else max(0, len(body) - int(last))
                    end = min(len(body), int(last) + 1) if first and last else len(body)
                    headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(body)}"
                    body, status = body[start:end], 206 if start < end else 416
            sent = {"cut": body[: len(body) // 2], "altered": body[::-1]}.get(fault, body)[: site.cut_after]
            site.sent[path] += len(sent) * (self.command == "GET")
            self._answer(status, sent, len(body), **headers)

    do_HEAD = do_GET

    def _answer(self, status, body=b"", length=0, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
