"""HTTP with retries, the user's proxy and CA bundle, and failures in plain words."""

import re
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests_file import FileAdapter
from urllib3 import BaseHTTPResponse
from urllib3.util import Retry

from torchkiln import __version__
from torchkiln.net.mirrors import MIRROR_HINT, Mirrors
from torchkiln.net.urls import expand, redact, server_part, stored_form
from torchkiln.system.errors import Unavailable
from torchkiln.system.waiting import PATIENCE_SECONDS, log, waiting_for

BUSY = (429, 500, 502, 503, 504)
_DEADLINE_SECONDS = 8
_RETRIES_OF_A_CUT_PAGE = 3


class _SpokenRetry(Retry):
    def sleep_for_retry(self, response: BaseHTTPResponse) -> bool:
        if (seconds := self.get_retry_after(response) or 0) > PATIENCE_SECONDS:
            pool = getattr(response, "_pool", None)
            server = f"{pool.host}:{pool.port}" if pool else "the server"
            log.info("waiting %.0f s, as %s asks with HTTP %d", seconds, server, response.status)
        return super().sleep_for_retry(response)


class _SessionWithoutNetrc(requests.Session):
    """Sends only the Authorization header that it is given. requests would put a login from .netrc in its place."""

    def __init__(self) -> None:
        super().__init__()
        self.auth = lambda request: request

    def rebuild_auth(self, prepared_request: requests.PreparedRequest, response: requests.Response) -> None:
        if self.should_strip_auth(response.url, prepared_request.url or ""):  # type: ignore[no-untyped-call]
            prepared_request.headers.pop("Authorization", None)


class Http:
    def __init__(self, mirrors: Mirrors) -> None:
        self.mirrors = mirrors
        self._logins: dict[str, str] = {}
        self._as_written: dict[str, str] = {}
        self._retrying_session = self._session(
            _SpokenRetry(total=5, connect=2, backoff_factor=0.5, status_forcelist=BUSY)
        )
        fail_fast = _SpokenRetry(total=3, connect=0, read=1, other=0, backoff_factor=0.3, status_forcelist=BUSY)
        self._fail_fast_session = self._session(fail_fast)
        self._registry_session = self._session(fail_fast, _SessionWithoutNetrc)

    def remember(self, written: str) -> None:
        """Take note of an address in the spec, whose credentials a build needs and the lock lacks."""
        for start in (server_part(written), written.removeprefix("git+")):
            if stored_form(start) != start:
                self._as_written[stored_form(start)] = start

    def requested_form(self, url: str) -> str:
        """Return where an address from a spec or a lock leads, with its credentials and its variables filled in."""
        known = [start for start in self._as_written if f"{url}/".startswith(f"{start.rstrip('/')}/")]
        if (start := max(known, key=len, default="")) and stored_form(url) == url:
            url = self._as_written[start] + url[len(start) :]
        return self.authorize(expand(url))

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
        self, url: str, *, fail_fast: bool = False, stream: bool = False, headers: Mapping[str, str] | None = None
    ) -> requests.Response:
        """Return the response, whatever its status. With `fail_fast`, a silent host is given up within seconds.

        An Authorization header, even an empty one, is the only login that is sent.
        """
        session = self._fail_fast_session if fail_fast else self._retrying_session
        given = {name: value for name, value in (headers or {}).items() if value}
        ask = partial(
            (self._registry_session if "Authorization" in (headers or {}) else session).get,
            self.authorize(url),
            headers={"Accept-Encoding": "identity" if stream else "gzip", **given},
            stream=True,
            timeout=(12, 180),
            # Passed here because requests lets the environment overrule a session's own.
            verify=self.mirrors.ca_bundle or True,
        )

        def whole() -> requests.Response:
            with waiting_for(f"{host_of(url)} to answer"):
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

    def send(self, method: str, url: str, headers: Mapping[str, str], body: Any = None) -> requests.Response:
        """Return the response to any other request. It is sent again when the server is busy or the line drops."""
        retry = _SpokenRetry(
            total=5,
            connect=2,
            read=2,
            backoff_factor=0.5,
            status_forcelist=BUSY,
            allowed_methods=None,
            raise_on_status=False,
        )
        given = {name: value for name, value in headers.items() if value}
        try:
            with self._session(retry, _SessionWithoutNetrc) as session:
                verify = self.mirrors.ca_bundle or True
                return session.request(method, url, headers=given, data=body, timeout=(12, 600), verify=verify)
        except (requests.RequestException, ValueError) as error:
            hint = "check the address and the network, and try again; what has arrived is not sent twice"
            raise Unavailable(f"{redact(url)} does not answer: {explain(error)}", hint) from error

    def head(self, url: str) -> Mapping[str, str]:
        """Return a file's headers, or none if the server does not give them. A download will find out why."""
        with suppress(requests.RequestException, ValueError), waiting_for(f"{host_of(url)} to answer"):
            verify = self.mirrors.ca_bundle or True
            with self._fail_fast_session.head(
                self.authorize(url),
                headers={"Accept-Encoding": "identity"},
                allow_redirects=True,
                timeout=5,
                verify=verify,
            ) as response:
                return response.headers if response.ok else {}
        return {}

    def _session(self, retry: Retry, kind: type[requests.Session] = requests.Session) -> requests.Session:
        session = kind()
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
    """Make a request under one deadline. requests' own leave out name lookups, and start afresh for each address."""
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


def host_of(url: str) -> str:
    return server_part(url).rpartition("@")[2].partition("/t/")[0].rpartition("/")[2] or "the file system"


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
