"""What the spec's conda channels hold."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timezone
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any, Protocol, TypeVar
from urllib.parse import unquote

import rattler
from rattler.exceptions import GatewayError, SolverError

from torchkiln.catalog.platforms import Platform
from torchkiln.conda.install import conda_address
from torchkiln.conda.lockfile import ALIAS
from torchkiln.net.mirrors import MIRROR_HINT
from torchkiln.net.urls import redact, stored_form, strip_credentials
from torchkiln.project.model import Project
from torchkiln.system.cache import Bucket
from torchkiln.system.errors import Unavailable
from torchkiln.system.files import fingerprint, overwrite
from torchkiln.system.process import set_for_libraries
from torchkiln.system.text import Origin

T = TypeVar("T")

_PLACES = ("url", "channel", "fn")
"""rattler adds these fields to a record. They are not in a channel's own list, and may hold a credential."""
_FRESH_SECONDS = 1200
"""A copy of conda-forge's lists is used for this long."""


class Named(Protocol):
    """A channel's name or address, with the place where it was written."""

    @property
    def url(self) -> str: ...

    @property
    def origin(self) -> Origin: ...


class Channels:
    def __init__(self, project: Project, addresses: Sequence[Named], work: Path | None = None) -> None:
        self._project, self._work = project, work
        self._addresses = addresses
        self._subdirs = [rattler.Subdir(name) for name in (project.platform.conda_subdir, "noarch")]
        self._records: dict[str, list[rattler.RepoDataRecord]] = {}
        written = [a.url if "://" in a.url or a.url.startswith("$") else f"{ALIAS}/{a.url}" for a in addresses]
        self.stored = [stored_form(url) for url in written]
        """These are the addresses as a lock holds them."""
        self._written = written

    @cached_property
    def urls(self) -> list[str]:
        """Return the real addresses, having checked that each one answers."""
        urls = [conda_address(self._project, url) for url in self._written]
        for url, address in zip(urls, self._addresses, strict=True):
            where = f" ({address.origin})" if address.origin.file else ""
            try:
                with self._project.http.get(f"{url}/noarch/repodata.json", fail_fast=True, stream=True) as response:
                    problem = "" if response.ok else f"{redact(url)} answers HTTP {response.status_code}"
            except Unavailable as error:
                problem = error.message
            if problem:
                raise Unavailable(f"cannot use the channel {redact(address.url)}{where}: {problem}", MIRROR_HINT)
        return urls

    def stored_address(self, url: str) -> str:
        """Return a package's address as a lock holds it, whatever a solver has made of its credentials."""
        plain = _without_credentials(url)
        starts = {f"{_without_credentials(real)}/": stored for real, stored in zip(self.urls, self.stored, strict=True)}
        start = max((each for each in starts if plain.startswith(each)), key=len, default="")
        return f"{starts[start]}/{plain.removeprefix(start)}" if start else stored_form(url)

    def address_of(self, name: str) -> str:
        """Return how the addresses of a channel's packages begin, without credentials."""
        return strip_credentials(self.urls[[address.url for address in self._addresses].index(name)]) + "/"

    def records(self, names: Iterable[str]) -> dict[str, list[rattler.RepoDataRecord]]:
        names = list(names)
        if new := [name for name in names if name not in self._records]:
            found = self._ask(lambda gateway: gateway.query(self.urls, self._subdirs, new, recursive=False))
            by_name: dict[str, list[rattler.RepoDataRecord]] = {name: [] for name in new}
            for record in (record for group in found for record in group):
                by_name[record.name.normalized].append(record)
            self._records.update(by_name)  # all at once, since another thread may be asking too
        return {name: self._records[name] for name in names}

    def nearest(
        self, specs: Sequence[str], virtual: dict[str, str], old: Mapping[str, str], as_of: date | None = None
    ) -> list[str]:
        """Return exact specs for the solution, as of a date, that is nearest to an old lock; or none without one.

        `old` has the start of each old package's file name. conda-lock cannot be told to prefer, only to take.
        """
        listed = self.records(old)
        preferred = [
            next((r for r in listed[name] if r.file_name.startswith(start)), None) for name, start in old.items()
        ]
        solution = self.solve(specs, virtual, [record for record in preferred if record], as_of)
        return [f"{record.name.normalized} =={record.version} {record.build}" for record in solution]

    def solve(
        self,
        specs: Sequence[str],
        virtual: dict[str, str],
        preferred: Sequence[rattler.RepoDataRecord] = (),
        as_of: date | None = None,
    ) -> list[rattler.RepoDataRecord]:
        """Return rattler's solution, or nothing if there is none."""
        host = [
            rattler.GenericVirtualPackage(
                rattler.PackageName(name), rattler.Version(version), rattler.BuildString(build or "0")
            )
            for name, (version, _, build) in ((name, value.partition(" ")) for name, value in virtual.items())
        ]
        try:
            return self._ask(
                lambda gateway: rattler.solve(
                    self.urls,
                    specs,
                    gateway,
                    self._subdirs,
                    locked_packages=preferred,
                    virtual_packages=host,
                    exclude_newer=datetime.combine(as_of, datetime.max.time(), timezone.utc) if as_of else None,
                    timestamp_policy="allow-missing",
                    channel_priority=rattler.ChannelPriority.Flexible,
                )
            )
        except SolverError:
            return []

    def write_excerpts(self, records: Sequence[rattler.RepoDataRecord], folder: Path) -> list[str]:
        """Write each channel as a folder that lists only its share of these records, and return their addresses.

        There are none if a package does not lie under its channel's address, since a lock would then misplace it.
        """
        left = {self.stored_address(record.url): record for record in records}
        for (number, stored), subdir in product(enumerate(self.stored), map(str, self._subdirs)):
            own = [url for url, record in left.items() if url == f"{stored}/{subdir}/{record.file_name}"]
            overwrite(folder / str(number) / subdir / "repodata.json", _repodata(map(left.pop, own)))
        return [] if left or not records else [(folder / str(number)).as_uri() for number in range(len(self.stored))]

    def open_recent_lists(self) -> None:
        """Read the lists before they are asked about, if the cache has a recent copy. No list is downloaded."""
        if recent := self._recent_gateway:
            with suppress(GatewayError):
                asyncio.run(recent.query(self.urls, self._subdirs, ["python"], recursive=False))

    def _ask(self, question: Callable[[rattler.Gateway], Coroutine[Any, Any, T]]) -> T:
        _ = self.urls
        # rattler takes its proxy and CA bundle from this process's environment alone.
        set_for_libraries(self._project.mirrors.network_variables)
        if recent := self._recent_gateway:
            with suppress(GatewayError):  # the cache lacks something after all
                return asyncio.run(question(recent))
            self._recent_gateway = None
        try:
            answer = asyncio.run(question(self._gateway))
        except GatewayError as error:
            raise Unavailable("cannot read the conda channels' package lists", MIRROR_HINT, str(error)) from error
        self._stamp.touch()
        return answer

    @cached_property
    def _gateway(self) -> rattler.Gateway:
        return rattler.Gateway(cache_dir=self._stamp.parent)

    @cached_property
    def _recent_gateway(self) -> rattler.Gateway | None:
        """Return a gateway to a recent copy of conda-forge's lists, which some mirrors send whole each time."""
        is_public = [address.url for address in self._addresses] == ["conda-forge"]
        if not (is_public and self._stamp.exists() and time.time() - self._stamp.stat().st_mtime < _FRESH_SECONDS):
            return None
        return rattler.Gateway(self._stamp.parent, rattler.SourceConfig(cache_action="force-cache-only"))

    @cached_property
    def _stamp(self) -> Path:
        """Return a file that lies among the cached lists, and is as old as they are."""
        # rattler writes each channel's whole address into its cache, so one with a secret gets a passing cache.
        passing = self._work if any(redact(url) != url for url in self.urls) else None
        folder = (passing or self._project.cache.path(Bucket.TOOL_CACHES)) / "repodata"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / f"{fingerprint([self.urls, self._project.platform.name])[:12]}.read"


def virtual_packages(platform: Platform, glibc: str, cuda: str | None) -> dict[str, str]:
    """Return the machine that the solver is to assume. Left alone, conda-lock assumes CUDA 11.4."""
    machine = {"__unix": "0", "__linux": "4.18", "__glibc": glibc, "__archspec": f"1 {platform.machine}"}
    return machine | ({"__cuda": cuda} if cuda else {})


def _repodata(records: Iterable[rattler.RepoDataRecord]) -> str:
    """Return the text of a repodata.json that lists these records."""
    listing: dict[str, dict[str, object]] = {"packages": {}, "packages.conda": {}}
    for record in records:
        section = listing["packages.conda" if record.file_name.endswith(".conda") else "packages"]
        fields = json.loads(record.to_json())
        section[record.file_name] = {key: value for key, value in fields.items() if key not in _PLACES}
    return json.dumps(listing)


def _without_credentials(url: str) -> str:
    return unquote(strip_credentials(url))


def is_python_package(record: rattler.RepoDataRecord) -> bool:
    return any(dependency.split()[0] == "python" for dependency in record.depends)


def accepts(record: rattler.RepoDataRecord, name: str, version: str) -> bool:
    """Return whether the record's dependencies allow this version of another package."""
    return all(rattler.VersionSpec(each).matches(rattler.Version(version)) for each in ranges_of(record, name))


def ranges_of(record: rattler.RepoDataRecord, name: str) -> list[str]:
    """Return the ranges to which the record's dependencies hold another package."""
    return sorted(words[1] for words in map(str.split, record.depends) if words[0] == name and len(words) > 1)


def runs_on(record: rattler.RepoDataRecord, python: str) -> bool:
    return accepts(record, "python", f"{python}.99") and accepts(record, "python_abi", python)


def is_for_cuda(record: rattler.RepoDataRecord, cuda: str) -> bool:
    """Return whether a part of the toolkit is for this CUDA, by its `cuda-version` or else by its own version."""
    if any(dependency.startswith("cuda-version") for dependency in record.depends):
        return accepts(record, "cuda-version", cuda)
    return str(record.version).startswith(f"{cuda}.")
