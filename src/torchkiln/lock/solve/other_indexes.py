"""The indexes and pages of links that a spec adds to PyPI."""

import json
import re
import secrets
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import cache, cached_property

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln.catalog.target import Target
from torchkiln.net.index import Link, Refused, page_links, project_links
from torchkiln.net.urls import redact, stored_form, variables_in
from torchkiln.project.model import Project
from torchkiln.spec.model import Address, LockedVersion, PipItem
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.spec.rules import is_public
from torchkiln.system.errors import InputError, Unavailable
from torchkiln.system.text import Origin, brief


def real_address(project: Project, url: str) -> str:
    """Return where an address from a spec or a lock leads on this machine."""
    return (project.root / url).resolve().as_uri() if url.startswith(".") else project.http.requested_form(url)


class OtherIndexes:
    """A package comes from the first index that lists it. One that refuses to say ends the locking.

    `names` are the packages that the spec itself asks for. `without_pypi` is the line that turns PyPI off.
    """

    def __init__(
        self,
        project: Project,
        addresses: Sequence[Address],
        names: Sequence[str] = (),
        without_pypi: Origin | None = None,
    ) -> None:
        self._project, self._names, self._without_pypi = project, names, without_pypi
        self._routes = {name: address for address in reversed(addresses) for name in address.only}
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
        """Return the files of each package that the spec names and ties to one index, or that is on one page."""
        named = (name for name, address in self._routes.items() if name in self._names or address.kind == "links")
        return {name: self._routed(name) for name in named}

    @cached_property
    def doubtful_index(self) -> Address | None:
        """Return a private index that may have a package although it answers as if it did not."""
        return next((index for index, hides in self.general.items() if hides and not is_public(index.url)), None)

    @property
    def is_relayed(self) -> bool:
        return bool(self.general or self._routes or self._without_pypi or self.relays_pypi)

    def refuse_doubtful(self, public: Sequence[str]) -> None:
        """Refuse PyPI's packages if a private index may have withheld its own, unless a setting allows them."""
        if (index := self.doubtful_index) and (names := [name for name in public if not self._is_allowed(name)]):
            message = (
                f"{redact(index.url)} ({index.origin}) answers 403 both for what it lacks and for what it withholds, "
                f"so PyPI's packages of these names may not be yours: {brief(names, 20)}"
            )
            allowed = json.dumps([*(entry.text for entry in self._project.settings.allow_pypi), *names])
            raise Unavailable(message, f"if all are public, set allow_pypi = {allowed} in torchkiln.toml")

    def own_loose_pages(self, target: Target, items: Iterable[PipItem]) -> dict[str, list[Link]]:
        """Return the files of each package that a private page of links has in a version that fits."""
        pages: dict[str, list[Link]] = {}
        for link in (link for page, links in self._loose.items() if not is_public(page.url) for link in links):
            pages.setdefault(_release_of(link)[0], []).append(link)
        ranges = {item.name: SpecifierSet(item.specifier) for item in items if item.specifier}

        def fits(link: Link) -> bool:
            name, version = _release_of(link)
            is_usable = not link.filename.endswith(".whl") or target.best_wheel([link.filename])
            return bool(name and is_usable) and (name not in ranges or ranges[name].contains(version, prereleases=True))

        return {name: links for name, links in pages.items() if any(map(fits, links))}

    def has_a_file_of(self, theirs: LockedVersion) -> bool:
        return any(f"sha256:{link.sha256}" in theirs.hashes for link in self.files_of(theirs.name))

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
        if own := self._routed(name) or self._first_listing(name):
            return own
        if not (self._without_pypi or (self.doubtful_index and not self._is_allowed(name))):
            return self._on_pypi(name) if self.relays_pypi else []
        # The solution is checked afterwards. Until then, no namesake's setup.py may run.
        wheels = [link for link in self._on_pypi(name) if link.filename.endswith(".whl")]
        if self._on_pypi(name) and not wheels:
            self.refuse_doubtful([name])
            message = f"the spec turns PyPI off ({self._without_pypi}), and its own sources lack {name}"
            raise InputError(message, "put it there, or let PyPI serve the rest, as --extra-index-url does")
        return wheels

    def loose_files(self, without: Container[str]) -> list[Link]:
        links = (link for page in self._loose.values() for link in page)
        return [link for link in links if canonicalize_name(link.filename.partition("-")[0]) not in without]

    def files_of(self, name: str) -> Iterator[Link]:
        for links in self._loose.values():
            yield from (link for link in links if canonicalize_name(link.filename).startswith(f"{name}-"))
        yield from self._routed(name) or self._first_listing(name) or self._on_pypi(name)

    def has_wheel(self, target: Target, item: PipItem) -> bool:
        """Return whether any of them, or PyPI, lists one that the item allows and the target can install."""
        usable = (wheel_identity(link.url) for link in self.files_of(item.name) if target.best_wheel([link.filename]))
        return any(wheel[1] in SpecifierSet(item.specifier) for wheel in usable if wheel)

    def lists(self, name: str) -> bool:
        """Return whether one of the spec's own indexes has a package."""
        return bool(self._routed(name) or self._first_listing(name))

    def lists_version(self, name: str, version: str) -> bool:
        return any(f"-{version}" in link.filename.lower() for link in self.files_of(name))

    def server_of(self, name: str, filename: str) -> dict[str, str]:
        """Return the fields that tell a lock where this file is."""
        if route := self._routes.get(name):
            return {route.kind: stored_form(route.url)}
        for page, links in self._loose.items():
            if any(link.filename == filename for link in links):
                return {"links": stored_form(page.url)}
        for index in self.general:
            if any(f.filename == filename for f in self._links(index, name)):
                return {"index": stored_form(index.url)}
        return {"index": "pypi"}

    @cached_property
    def _loose(self) -> dict[Address, list[Link]]:
        return {page: self._links(page, "") for page in self._pages if not page.only}

    def _routed(self, name: str) -> list[Link]:
        """Return the files of a package that is tied to one index, which must list it."""
        if not (route := self._routes.get(name)):
            return []
        links = self._links(route, name if route.kind == "index" else "")
        links = [link for link in links if route.kind == "index" or _release_of(link)[0] == name]
        if not links and (route.kind == "index" or name in self._names):
            message = f"{name} is to come from {redact(route.url)}, which does not list it ({route.origin})"
            raise InputError(message, "check the name, and that your login may see the package")
        return links

    def _is_allowed(self, name: str) -> bool:
        return any(fnmatch(name, canonicalize_name(entry.text)) for entry in self._project.settings.allow_pypi)

    def _first_listing(self, name: str) -> list[Link]:
        return next(filter(None, (self._links(index, name) for index in self.general)), [])

    def _ask(self, index: Address, name: str) -> list[Link]:
        hides_absence = index.kind == "index" and self.general.get(index, False)
        with _naming_in_errors(index):
            url = real_address(self._project, index.url)
            if index.kind == "links":
                return page_links(self._project.http, url)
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


def _release_of(link: Link) -> tuple[str, str]:
    """Return the name and version of a wheel or a source archive. Both are empty for any other file."""
    source = re.fullmatch(r"(.+?)-(\d[\w.+!]*?)\.(?:tar\.\w+|tgz|zip)", link.filename)
    return wheel_identity(link.url) or ((canonicalize_name(source[1]), source[2]) if source else ("", ""))


@contextmanager
def _naming_in_errors(address: Address) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        message = f"cannot use {redact(address.url)} ({address.origin}): {error.message}"
        hint = error.hint if isinstance(error, Refused) else "correct or remove that line; a proxy goes in HTTPS_PROXY"
        raise Unavailable(message, hint) from error
