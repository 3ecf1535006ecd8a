"""Asking a container registry what an image's name stands for."""

import base64
import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import requests

from torchkiln.catalog.platforms import Platform
from torchkiln.net.http import Http
from torchkiln.system.errors import InputError, Unavailable

_REFERENCE = re.compile(
    r"(?:(?P<host>localhost(?::\d+)?|[\w-]+(?:\.[\w-]+)+(?::\d+)?|[\w-]+:\d+)/)?"
    r"(?P<repository>[a-z0-9][a-z0-9._/-]*)(?::(?P<tag>\w[\w.-]*))?(?:@(?P<digest>sha256:[0-9a-f]{64}))?",
    re.ASCII,
)
_MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        *("oci.image.index.v1", "docker.distribution.manifest.list.v2"),
        *("oci.image.manifest.v1", "docker.distribution.manifest.v2"),
    )
)
_HINT = "check the name; for a private image, run `docker login` or set APPTAINER_DOCKER_USERNAME and _PASSWORD"


@dataclass(frozen=True)
class Reference:
    host: str
    repository: str
    tag: str
    digest: str

    @classmethod
    def parse(cls, text: str) -> "Reference":
        found = _REFERENCE.fullmatch(text.removeprefix("docker://"))
        if not found:
            raise InputError(f"{text!r} is not an image's name", "write it as in ubuntu:24.04")
        return cls(**found.groupdict(""))

    def pinned(self, digest: str) -> "Reference":
        return replace(self, digest=digest)

    @property
    def is_plain_http(self) -> bool:
        return self.host.partition(":")[0] in ("localhost", "127.0.0.1")

    def __str__(self) -> str:
        # Apptainer refuses a name that has both a tag and a digest.
        version = f"@{self.digest}" if self.digest else f":{self.tag}" if self.tag else ""
        return f"{self.host}{'/' if self.host else ''}{self.repository}{version}"


@dataclass(frozen=True)
class RemoteImage:
    digest: str
    config: dict[str, Any]
    """This is env, WorkingDir, Entrypoint and the rest."""


def describe(http: Http, reference: Reference, platform: Platform) -> RemoteImage:
    registry = Registry(http, reference)
    top = registry.get(f"manifests/{reference.digest or reference.tag or 'latest'}")
    try:
        manifest = top.json()
        if "manifests" in manifest:
            platforms = {(m["platform"]["os"], m["platform"]["architecture"]): m for m in manifest["manifests"]}
            manifest = registry.get(f"manifests/{platforms['linux', platform.oci_architecture]['digest']}").json()
        image = registry.get(f"blobs/{manifest['config']['digest']}").json()
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{reference} has no image for linux/{platform.oci_architecture}", "choose another") from error
    return RemoteImage(f"sha256:{hashlib.sha256(top.content).hexdigest()}", image.get("config") or {})


class Registry:
    def __init__(self, http: Http, reference: Reference) -> None:
        on_hub = reference.host in ("", "docker.io", "index.docker.io")
        host = "registry-1.docker.io" if on_hub else reference.host
        repository = (
            f"library/{reference.repository}" if on_hub and "/" not in reference.repository else reference.repository
        )
        self.base = f"{'http' if reference.is_plain_http else 'https'}://{host}/v2/{repository}"
        self._http, self._reference, self.authorization = http, reference, ""

    def get(self, path: str) -> requests.Response:
        try:
            response = self._ask(path)
            if response.status_code == 401 and not self.authorization:
                self.authorization = self.log_in(response.headers.get("WWW-Authenticate", ""))
                response = self._ask(path)
        except Unavailable as error:
            raise Unavailable(f"cannot look up {self._reference}: {error.message}", _HINT) from error
        if not response.ok:
            raise Unavailable(f"cannot look up {self._reference}: HTTP {response.status_code}", _HINT)
        return response

    def _ask(self, path: str) -> requests.Response:
        return self._http.get(
            f"{self.base}/{path}", fail_fast=True, headers={"Accept": _MANIFESTS, "Authorization": self.authorization}
        )

    def log_in(self, challenge: str) -> str:
        basic, identity_token = self._stored_login()
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        if not challenge.lower().startswith("bearer") or "realm" not in fields:
            return basic
        realm = fields.pop("realm")
        if identity_token:
            form = fields | {"grant_type": "refresh_token", "refresh_token": identity_token, "client_id": "torchkiln"}
            answer = self._http.send("POST", realm, {}, form)
        else:
            answer = self._http.get(f"{realm}?{urlencode(fields)}", fail_fast=True, headers={"Authorization": basic})
        token = re.search(r'"(?:access_)?token": *"([^"]+)"', answer.text)
        return f"Bearer {token[1]}" if token else basic

    def _stored_login(self) -> tuple[str, str]:
        """Return the header for a name and a password, and the identity token that some logins leave instead."""
        from docker import auth, errors

        login, token = [os.environ.get(f"APPTAINER_DOCKER_{part}") for part in ("USERNAME", "PASSWORD")], ""
        for file in _login_files():
            if all(login) or token:
                break
            with suppress(errors.DockerException):  # a credential helper that is not installed here
                stored = auth.load_config(file).resolve_authconfig(self._reference.host or None) or {}
                login = [stored.get(key) or stored.get(key.title()) for key in ("username", "password")]
                token = stored.get("IdentityToken", "")
        return f"Basic {base64.b64encode(f'{login[0]}:{login[1]}'.encode()).decode()}" if all(login) else "", token


def _login_files() -> list[str | None]:
    """Return where `login` of podman, Docker (None) and Apptainer has left its credentials."""
    named = os.environ.get("REGISTRY_AUTH_FILE")
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    podman = f"{runtime}/containers/auth.json" if runtime else f"/run/containers/{os.getuid()}/auth.json"
    at_home = (".config/containers/auth.json", ".apptainer/docker-config.json", ".singularity/docker-config.json")
    files = [named, podman, *(str(Path.home() / name) for name in at_home)]
    found = [file for file in files if file and os.access(file, os.R_OK)]
    return [*found[: bool(named)], None, *found]
