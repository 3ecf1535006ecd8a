"""HTTP with retries, the user's proxy and CA bundle, and failures in plain words."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests_file import FileAdapter
from urllib3.util import Retry

from torchkiln import __version__
from torchkiln.errors import Unavailable
from torchkiln.net.mirrors import MIRROR_HINT, Mirrors
from torchkiln.net.urls import redact

_BUSY = (429, 500, 502, 503, 504)
_DEADLINE_SECONDS = 8
_RETRIES_OF_A_CUT_PAGE = 3


class Http:
    def __init__(self, mirrors: Mirrors) -> None:
        self.mirrors = mirrors
        self._logins: dict[str, str] = {}
        self._retrying_session = self._session(Retry(total=5, connect=2, backoff_factor=0.5, status_forcelist=_BUSY))
        self._fail_fast_session = self._session(
            Retry(total=3, connect=0, read=1, other=0, backoff_factor=0.3, status_forcelist=_BUSY)
        )

    def authorize(self, url: str) -> str:
        """Return the address with its host's credentials. Those seen once serve the host's other files too."""
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        key = f"{parts.scheme}://{host}"
        if login:
            self._logins[key] = login
        elif key in self._logins:
            return parts._replace(netloc=f"{self._logins[key]}@{host}").geturl()
        return url

    def get(
        self, url: str, *, fail_fast: bool = False, stream: bool = False, accept: str = "*/*", authorization: str = ""
    ) -> requests.Response:
        """Return the response, whatever its status. With `fail_fast`, a silent host is given up within seconds."""
        headers = {"Accept": accept, "Accept-Encoding": "identity" if stream else "gzip"}
        ask = partial(
            (self._fail_fast_session if fail_fast else self._retrying_session).get,
            self.authorize(url),
            headers=headers | ({"Authorization": authorization} if authorization else {}),
            stream=True,
            timeout=(12, 180),
            # Passed here because requests lets the environment overrule a session's own.
            verify=self.mirrors.ca_bundle or True,
        )

        def whole() -> requests.Response:
            response = _within_deadline(ask) if fail_fast else ask()
            if not stream:
                _ = response.content
            return response

        try:
            # The session's own retries end once the headers have come.
            for _ in range(_RETRIES_OF_A_CUT_PAGE):
                with suppress(requests.exceptions.ChunkedEncodingError):
                    return whole()
            return whole()
        except (requests.RequestException, ValueError) as error:
            raise no_answer(url, explain(error)) from error

    def size(self, url: str) -> int:
        """Return a file's size, or 0 if the server does not say. A download will find out why."""
        with suppress(requests.RequestException, ValueError):
            verify = self.mirrors.ca_bundle or True
            with self._fail_fast_session.head(
                self.authorize(url), allow_redirects=True, timeout=5, verify=verify
            ) as response:
                return int(response.headers.get("Content-Length", 0)) if response.ok else 0
        return 0

    def _session(self, retry: Retry) -> requests.Session:
        session = requests.Session()
        session.headers["User-Agent"] = f"torchkiln/{__version__}"
        if self.mirrors.proxy:
            session.proxies = dict.fromkeys(("http", "https"), self.mirrors.proxy)
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=retry, pool_maxsize=16))
        session.mount("file://", _FolderAdapter())
        return session


class _FolderAdapter(FileAdapter):
    """Serves a mirror on a shared disk as a web server would."""

    def send(self, request: requests.PreparedRequest, *args: Any, **options: Any) -> Any:
        if request.url and request.url.endswith("/"):
            request.url += "index.html"
        return super().send(request, *args, **options)


def _within_deadline(ask: Callable[[], requests.Response]) -> requests.Response:
    """requests' own time-outs leave out name lookups, and apply afresh to each of a host's addresses."""
    answer: Future[requests.Response] = Future()

    def work() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    if not wait([answer], _DEADLINE_SECONDS).done:
        raise requests.Timeout("timed out")
    return answer.result()


def no_answer(url: str, reason: str) -> Unavailable:
    return Unavailable(f"{redact(url)} does not answer: {reason}", MIRROR_HINT)


def explain(error: Exception) -> str:
    """Return the cause at the bottom of requests' chain of exceptions."""
    text = str(error)
    if isinstance(error, requests.exceptions.SSLError):
        return "its certificate is not trusted (SSL_CERT_FILE names a CA bundle)"
    if "timed out" in text or "Timeout" in text:
        return "timed out"
    if found := re.search(r"too many (\d+) error", text):
        return f"HTTP {found[1]}"
    found = re.search(r"\[Errno -?\d+\] ([\w ]+)", text)
    return found[1].lower() if found else "the connection broke"
