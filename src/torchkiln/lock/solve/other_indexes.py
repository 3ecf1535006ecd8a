"""The indexes and pages of links that a spec adds to PyPI."""

from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln.errors import Unavailable
from torchkiln.net.index import Link, page_links, project_links
from torchkiln.net.urls import expand, redact, strip_credentials
from torchkiln.project import Project
from torchkiln.spec.model import Address, PipItem
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.target import Target


def real_address(project: Project, url: str) -> str:
    """Return where an address from a spec or a lock leads on this machine."""
    if url.startswith("."):
        return (project.root / url).resolve().as_uri()
    return project.http.authorize(expand(url))


class OtherIndexes:
    def __init__(self, project: Project, addresses: Sequence[Address]) -> None:
        self._project = project
        self._indexes = [address for address in addresses if address.kind == "index"]
        self._pages = [address for address in addresses if address.kind == "links"]

    @cached_property
    def addresses(self) -> list[str]:
        """These are the indexes that may serve any package, each known to answer."""
        general = [index for index in self._indexes if not index.only]
        for index in general:
            self._links(index, "pip")
        return [real_address(self._project, index.url) for index in general]

    @cached_property
    def routed_pages(self) -> dict[str, list[Link]]:
        return {name: self._links(index, name) for index in self._indexes for name in index.only}

    def loose_files(self, without: Container[str]) -> list[Link]:
        return [
            replace(link, url=self._project.http.authorize(link.url))
            for links in self._loose.values()
            for link in links
            if canonicalize_name(link.filename.partition("-")[0]) not in without
        ]

    def files_of(self, name: str) -> Iterator[Link]:
        for links in self._loose.values():
            yield from (link for link in links if canonicalize_name(link.filename).startswith(f"{name}-"))
        for index in self._indexes:
            yield from self._links(index, name)
        yield from project_links(self._project.http, self._project.mirrors.pip_index, name)

    def has_wheel(self, target: Target, item: PipItem) -> bool:
        """Return whether any of them, or PyPI, lists one that the item allows and the target can install."""
        usable = (wheel_identity(link.url) for link in self.files_of(item.name) if target.best_wheel([link.filename]))
        return any(wheel[1] in SpecifierSet(item.specifier) for wheel in usable if wheel)

    def server_of(self, name: str, filename: str) -> dict[str, str]:
        """Return the fields that tell a lock where this file is."""
        for page, links in self._loose.items():
            if any(link.filename == filename for link in links):
                return {"links": strip_credentials(page.url)}
        for index in self._indexes:
            if name in (index.only or [name]) and any(f.filename == filename for f in self._links(index, name)):
                return {"index": strip_credentials(index.url)}
        return {"index": "pypi"}

    @cached_property
    def _loose(self) -> dict[Address, list[Link]]:
        loose = {}
        for page in self._pages:
            with _naming_in_errors(page):
                loose[page] = page_links(self._project.http, real_address(self._project, page.url))
        return loose

    def _links(self, index: Address, name: str) -> list[Link]:
        with _naming_in_errors(index):
            return project_links(self._project.http, real_address(self._project, index.url), name)


@contextmanager
def _naming_in_errors(address: Address) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        message = f"cannot use {redact(address.url)} ({address.origin}): {error.message}"
        raise Unavailable(message, "correct or remove that line; a proxy goes in HTTPS_PROXY") from error
