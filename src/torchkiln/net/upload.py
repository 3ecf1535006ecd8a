"""Sending blobs and manifests to a container registry."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import urlencode, urljoin

import requests

from torchkiln.net.http import BUSY, Http
from torchkiln.net.registry import Reference, Registry
from torchkiln.net.urls import origin_of
from torchkiln.system.errors import Unavailable

_LOG_IN = "log in with `docker login`, `podman login` or `apptainer registry login`, as someone who may push there"
_ATTEMPTS = 3


@dataclass(frozen=True)
class _Body:
    """requests sends a length for a body that knows it, and some registries take no other."""

    size: int
    chunks: Callable[[], Iterable[bytes]]

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.chunks())


class Uploader:
    def __init__(self, http: Http, reference: Reference) -> None:
        self._http, self._reference, self._registry = http, reference, Registry(http, reference)

    def has_blob(self, digest: str) -> bool:
        return self._ask("HEAD", f"{self._registry.base}/blobs/{digest}").ok

    def send_blob(self, digest: str, size: int, chunks: Callable[[], Iterable[bytes]]) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            opened = self._require(self._ask("POST", f"{self._registry.base}/blobs/uploads/"))
            place = urljoin(opened.url, opened.headers.get("Location", ""))
            place += f"{'&' if '?' in place else '?'}{urlencode({'digest': digest})}"
            response = self._ask("PUT", place, "application/octet-stream", _Body(size, chunks))
            # A registry may discard an upload that was cut, and then refuse its repeat. So a new one is opened.
            if response.ok or response.status_code in BUSY or attempt == _ATTEMPTS:
                self._require(response)
                return

    def send_manifest(self, media_type: str, content: bytes) -> None:
        place = f"{self._registry.base}/manifests/{self._reference.tag or 'latest'}"
        self._require(self._ask("PUT", place, media_type, content))

    def _ask(self, method: str, url: str, media_type: str = "", body: object = None) -> requests.Response:
        registry = self._registry
        is_the_registry = origin_of(url) == origin_of(registry.base)  # storage elsewhere gets no credentials

        def send() -> requests.Response:
            headers = {"Authorization": registry.authorization if is_the_registry else "", "Content-Type": media_type}
            return self._http.send(method, url, headers, body)

        response = send()
        # A token allows only what it was asked for, and lasts for minutes.
        if response.status_code == 401 and is_the_registry:
            registry.authorization = registry.log_in(response.headers.get("WWW-Authenticate", ""))
            response = send()
        return response

    def _require(self, response: requests.Response) -> requests.Response:
        if not response.ok:
            hint = _LOG_IN if response.status_code in (401, 403) else "check the name, and the registry's limits"
            hint = "the registry is busy or down; try again later" if response.status_code in BUSY else hint
            raise Unavailable(
                f"cannot push to {self._reference}: HTTP {response.status_code}", hint, response.text[:500]
            )
        return response
