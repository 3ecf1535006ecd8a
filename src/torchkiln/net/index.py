"""The files that a wheel index or a page of links lists."""

from dataclasses import dataclass
from datetime import date
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pypi_simple import ACCEPT_JSON_PREFERRED, ProjectPage, RepositoryPage, UnsupportedContentTypeError

from torchkiln.net.http import Http, no_answer
from torchkiln.net.urls import file_name

# PyTorch's index answers 403 for a project that it does not have.
_ABSENT = (403, 404)


@dataclass(frozen=True)
class Link:
    filename: str
    url: str
    sha256: str = ""
    has_metadata: bool = False
    requires_python: str = ""
    uploaded: date | None = None
    yanked: bool = False


def project_links(http: Http, index: str, name: str, *, fail_fast: bool = False) -> list[Link]:
    """Return a project's files, or none if the index lacks the project."""
    url = f"{index.rstrip('/')}/{name}/"
    response = http.get(url, fail_fast=fail_fast, accept=ACCEPT_JSON_PREFERRED)
    if response.status_code in _ABSENT:
        return []
    if not response.ok:
        raise no_answer(url, f"HTTP {response.status_code}")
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
    ]


def page_links(http: Http, url: str) -> list[Link]:
    """Return the files behind pip's --find-links: a page of links, or a folder."""
    parts = urlsplit(url)
    if parts.scheme == "file" and (folder := Path(url2pathname(parts.path))).is_dir():
        return [Link(path.name, path.as_uri()) for path in sorted(folder.iterdir())]
    response = http.get(url)
    if not response.ok:
        raise no_answer(url, f"HTTP {response.status_code}")
    links = []
    for anchor in RepositoryPage.from_html(response.content, response.url).links:
        address, _, fragment = anchor.url.partition("#")
        links.append(Link(file_name(address), address, fragment.partition("sha256=")[2]))
    return links
