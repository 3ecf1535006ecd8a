"""The files that a wheel index or a page of links lists."""

import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pypi_simple import ACCEPT_JSON_PREFERRED, ProjectPage, RepositoryPage, UnsupportedContentTypeError
from requests import Response

from torchkiln.net.http import Http, no_answer
from torchkiln.net.urls import file_name, redact
from torchkiln.system.errors import Unavailable

_PACKAGE_FILE = re.compile(r"\.(whl|zip|tgz|tar)\b")


class Refused(Unavailable):
    """A server would not show a page. That says nothing about whether the package is there."""

    def __init__(self, url: str, how: str) -> None:
        super().__init__(f"{redact(url)} refuses us: {how}", "check the token or password, and what it may read")
        self.how = how


@dataclass(frozen=True)
class Link:
    filename: str
    url: str
    sha256: str = ""
    has_metadata: bool = False
    requires_python: str = ""
    uploaded: date | None = None
    yanked: bool = False


def project_links(
    http: Http, index: str, name: str, *, fail_fast: bool = False, hides_absence: bool = False
) -> list[Link]:
    """Return a project's files, or none if the index lacks the project.

    An index that `hides_absence`, as PyTorch's does, answers 403 for what it lacks.
    """
    url = f"{index.rstrip('/')}/{name}/"
    response = http.get(url, fail_fast=fail_fast, headers={"Accept": ACCEPT_JSON_PREFERRED})
    if response.status_code == 404 or (response.status_code == 403 and hides_absence):
        return []
    _require_page(url, response)
    try:
        page = ProjectPage.from_response(response, name)
    except (UnsupportedContentTypeError, ValueError) as error:
        raise no_answer(url, "it is not a package index") from error
    return [
        Link(
            filename=file_name(package.url),
            url=package.url,
            sha256=package.digests.get("sha256", ""),
            has_metadata=bool(package.has_metadata),
            requires_python=package.requires_python or "",
            uploaded=package.upload_time.date() if package.upload_time else None,
            yanked=package.is_yanked,
        )
        for package in page.packages
        if _PACKAGE_FILE.search(file_name(package.url))
    ]


def page_links(http: Http, url: str) -> list[Link]:
    """Return the files behind pip's --find-links: a page of links, or a folder."""
    parts = urlsplit(url)
    if parts.scheme == "file" and (folder := Path(url2pathname(parts.path))).is_dir():
        return [Link(path.name, path.as_uri()) for path in sorted(folder.iterdir())]
    response = http.get(url)
    _require_page(url, response)
    links = []
    for anchor in RepositoryPage.from_html(response.content, response.url).links:
        address, _, fragment = anchor.url.partition("#")
        links.append(Link(file_name(address), address, fragment.partition("sha256=")[2]))
    return links


def _require_page(url: str, response: Response) -> None:
    if response.status_code in (401, 403):
        raise Refused(url, f"HTTP {response.status_code}")
    if not response.ok:
        raise no_answer(url, f"HTTP {response.status_code}")
    led_elsewhere = response.history and file_name(response.url.rstrip("/")) != file_name(url.rstrip("/"))
    if (led_elsewhere or b"<form" in response.content) and not _PACKAGE_FILE.search(response.text):
        raise Refused(url, "it shows a login or some other page instead")
