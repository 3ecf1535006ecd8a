"""One download, which goes on where it stopped when the connection is cut."""

import hashlib
from pathlib import Path

from urllib3.exceptions import HTTPError

from torchkiln.net.http import Http, explain, no_answer
from torchkiln.net.mirrors import MIRROR_HINT
from torchkiln.net.urls import redact
from torchkiln.system.errors import Unavailable
from torchkiln.system.files import CHUNK, read_chunks
from torchkiln.system.reporter import Bar
from torchkiln.system.tasks import stop_if_asked

_CUTS_WITHOUT_PROGRESS = 3


def transfer(http: Http, url: str, draft: Path, bar: Bar, *, counted: bool) -> str:
    """Complete `draft`, which may hold the file's start, and return its sha256.

    `counted` says whether the bar's total holds the file's size already.
    """
    draft.touch()
    digest, size = hashlib.sha256(), 0
    for chunk in read_chunks(draft):
        digest.update(chunk)
        size += len(chunk)
    bar.advance(size)
    furthest, cuts, version = size, 0, ""
    while True:
        stop_if_asked()
        # With If-Range, a file that has changed meanwhile is sent whole.
        headers = {"Range": f"bytes={size}-"} | ({"If-Range": version} if version else {}) if size else {}
        with http.get(url, stream=True, headers=headers) as response:
            if not response.ok and not (size and response.status_code == 416):
                hint = "the server has no such file; check its address" if response.status_code == 404 else MIRROR_HINT
                raise Unavailable(f"cannot download {redact(url)}: HTTP {response.status_code}", hint)
            if not response.headers.get("Content-Range", "").startswith(f"bytes {size}-"):
                bar.advance(-size)
                digest, size = hashlib.sha256(), 0
                if response.status_code != 200 and headers:  # it cannot give the part that was asked for
                    continue
            if not counted:
                bar.extend(size + int(response.headers.get("Content-Length", 0)))
            etag = response.headers.get("ETag", "")
            counted, version = True, etag if etag.startswith('"') else response.headers.get("Last-Modified", "")
            try:
                with draft.open("ab" if size else "wb") as file:
                    while chunk := response.raw.read(CHUNK):
                        stop_if_asked()
                        file.write(chunk)
                        digest.update(chunk)
                        size += len(chunk)
                        bar.advance(len(chunk))
                return digest.hexdigest()
            except HTTPError as error:
                furthest, cuts = max(furthest, size), 1 if size > furthest else cuts + 1
                if cuts == _CUTS_WITHOUT_PROGRESS:
                    raise no_answer(url, explain(error)) from error
