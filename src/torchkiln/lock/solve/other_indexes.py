"""The indexes and pages of links that a spec adds to PyPI."""

import secrets
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln.catalog.target import Target
from torchkiln.net.index import Link, Refused, page_links, project_links
from torchkiln.net.urls import redact, stored_form, variables_in
from torchkiln.project.model import Project
from torchkiln.spec.model import Address, PipItem
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.system.errors import InputError, Unavailable


def real_address(project: Project, url: str) -> str:
    """Return where an address from a spec or a lock leads on this machine."""
    return (project.root / url).resolve().as_uri() if url.startswith(".") else project.http.requested_form(url)


class OtherIndexes:
    """A package comes from the first index that lists it. One that refuses to say ends the locking.

    `names` are the packages that the spec itself asks for.
    """

    def __init__(self, project: Project, addresses: Sequence[Address], names: Sequence[str] = ()) -> None:
        self._project, self._names = project, names
        self._indexes = [address for address in addresses if address.kind == "index"]
        self._pages = [address for address in addresses if address.kind == "links"]
        self._links = cache(self._ask)
        self._on_pypi = cache(lambda name: project_links(project.http, project.mirrors.pip_index, name))

    @cached_property
    def general(self) -> dict[Address, bool]:
        """Return the indexes that may serve any package. Each is known to answer, and is marked if it hides absence."""
        return {index: self._hides_absence(index) for index in self._indexes if not index.only}

    @cached_property
    def routed_pages(self) -> dict[str, list[Link]]:
        pages = {}
        for index in self._indexes:
            for name in index.only:
                pages[name] = self._links(index, name)
                if not pages[name] and name in self._names:
                    message = f"{name} is to come from {redact(index.url)}, which does not list it ({index.origin})"
                    raise InputError(message, "check the name, and that your login may see the package")
        return pages

    @cached_property
    def relays_pypi(self) -> bool:
        """Return whether uv reads PyPI through the relay, as it does where it would fetch whole wheels for metadata."""
        http, mirror = self._project.http, self._project.mirrors.pip_index
        if variables_in(redact(mirror)):  # uv would keep their values in its cache
            return True
        with suppress(Unavailable):
            for link in (link for name in ("filelock", *self._names[:3]) for link in self._on_pypi(name)):
                if link.filename.endswith(".whl"):
                    return not (link.has_metadata or http.head(link.url).get("Accept-Ranges") == "bytes")
        return True

    def for_relay(self, name: str) -> list[Link]:
        """Return a package's files, or none if uv is to ask PyPI for them."""
        own = self._first_listing(name)
        return own or (self._on_pypi(name) if self.relays_pypi else [])

    def loose_files(self, without: Container[str]) -> list[Link]:
        links = (link for page in self._loose.values() for link in page)
        return [link for link in links if canonicalize_name(link.filename.partition("-")[0]) not in without]

    def files_of(self, name: str) -> Iterator[Link]:
        for links in self._loose.values():
            yield from (link for link in links if canonicalize_name(link.filename).startswith(f"{name}-"))
        yield from self.routed_pages.get(name) or self._first_listing(name) or self._on_pypi(name)

    def has_wheel(self, target: Target, item: PipItem) -> bool:
        """Return whether any of them, or PyPI, lists one that the item allows and the target can install."""
        usable = (wheel_identity(link.url) for link in self.files_of(item.name) if target.best_wheel([link.filename]))
        return any(wheel[1] in SpecifierSet(item.specifier) for wheel in usable if wheel)

    def lists_version(self, name: str, version: str) -> bool:
        return any(f"-{version}" in link.filename.lower() for link in self.files_of(name))

    def server_of(self, name: str, filename: str) -> dict[str, str]:
        """Return the fields that tell a lock where this file is."""
        for page, links in self._loose.items():
            if any(link.filename == filename for link in links):
                return {"links": stored_form(page.url)}
        for index in self._indexes:
            if name in (index.only or [name]) and any(f.filename == filename for f in self._links(index, name)):
                return {"index": stored_form(index.url)}
        return {"index": "pypi"}

    @cached_property
    def _loose(self) -> dict[Address, list[Link]]:
        loose = {}
        for page in self._pages:
            with _naming_in_errors(page):
                loose[page] = page_links(self._project.http, real_address(self._project, page.url))
        return loose

    def _first_listing(self, name: str) -> list[Link]:
        return next(filter(None, (self._links(index, name) for index in self.general)), [])

    def _ask(self, index: Address, name: str) -> list[Link]:
        hides_absence = self.general.get(index, False)
        with _naming_in_errors(index):
            url = real_address(self._project, index.url)
            return project_links(self._project.http, url, name, hides_absence=hides_absence)

    def _hides_absence(self, index: Address) -> bool:
        """Return whether an index answers 403 for what it lacks, as S3 does. It must serve something to be believed."""
        http = self._project.http
        with _naming_in_errors(index):
            url = real_address(self._project, index.url)
            try:
                project_links(http, url, f"no-such-package-{secrets.token_hex(6)}")
            except Refused as refusal:
                pages = (project_links(http, url, name, hides_absence=True) for name in self._names)
                if refusal.how != "HTTP 403" or not any(pages):
                    raise Refused(url, refusal.how) from refusal
                return True
        return False


@contextmanager
def _naming_in_errors(address: Address) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        message = f"cannot use {redact(address.url)} ({address.origin}): {error.message}"
        hint = error.hint if isinstance(error, Refused) else "correct or remove that line; a proxy goes in HTTPS_PROXY"
        raise Unavailable(message, hint) from error
