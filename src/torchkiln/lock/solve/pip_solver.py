"""Solving the pip side with uv."""

import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import tomli
import tomli_w
from packaging.utils import canonicalize_name
from packaging.version import VERSION_PATTERN

from torchkiln.catalog.target import Target
from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.cutoff import Cutoff
from torchkiln.lock.solve.index_relay import IndexRelay
from torchkiln.lock.solve.local_index import Stub, write_page, write_stub
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.lock.solve.source_packages import DirectRequirement, obtain, static_metadata, with_static_metadata
from torchkiln.net import trees
from torchkiln.net.index import Link
from torchkiln.net.mirrors import MIRROR_HINT
from torchkiln.net.urls import file_name, redact, refuse_secret_query, stored_form
from torchkiln.project.model import Project
from torchkiln.project.uv import BUILD_CONSTRAINT, run_uv
from torchkiln.spec.model import PipItem, Spec, applies
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.spec.rules import pypi_name
from torchkiln.system.errors import KilnError, ToolFailed, Unavailable, Unsatisfiable
from torchkiln.system.process import ProcessResult
from torchkiln.system.text import read_text

_MOST_RUNS = 80
_BUILD_FAILURE = re.compile(r"Failed to (?:download and )?build `(?:([\w.-]+)==([^`]+)|(?:[\w.-]+ @ )?(file:[^`]+))`")


@dataclass(frozen=True)
class PipProblem:
    target: Target
    python: str
    """This includes the patch number, which packages' own limits can depend on."""
    items: Sequence[PipItem]
    constraints: Sequence[str]
    source: str
    pages: dict[str, list[Link]]
    """These are the only files that these packages may come from; `source` serves them."""
    stubs: Sequence[Stub] = ()
    """These stand for what conda installs."""


@dataclass
class PipSolver:
    project: Project
    work: Path
    others: OtherIndexes
    relay: IndexRelay
    cutoff: Cutoff
    previous: tuple[PipPackage, ...]
    spec: Spec
    upgraded: frozenset[str] = frozenset()
    files: dict[str, Link] = field(default_factory=dict)
    """These are the files that have been chosen, by their names."""
    _direct: dict[PipItem, DirectRequirement] = field(default_factory=dict)
    _solved: dict[tuple[PipPackage, ...], tuple[PipProblem, Sequence[PipItem]]] = field(default_factory=dict)
    _unbuildable: list[Stub] = field(default_factory=list)

    def solve(self, problem: PipProblem) -> tuple[PipPackage, ...]:
        """Solve as of the cutoff. One that is only preferred is lifted where nothing else helps."""
        moved = dict(self.cutoff.moved)
        try:
            return self._solve(problem)
        except Unsatisfiable:
            if not (self.cutoff.is_preferred and self.cutoff.uv_options()):
                raise
            self.cutoff.moved = moved
        self.cutoff.is_lifted = True
        try:
            return self._solve(problem)
        except KilnError:
            self.cutoff.is_lifted = False
            raise

    def _solve(self, problem: PipProblem) -> tuple[PipPackage, ...]:
        items = [item for item in problem.items if applies(item.marker, problem.python, problem.target.platform)]
        for item in (item for item in items if item.url and item not in self._direct):
            commits = [
                PipPackage(name=item.name, version="", url=each.url, asked=item.url)
                for each in self.spec.locked
                if each.url and each.name == item.name
            ]
            self._direct[item] = obtain(self.project, item, self.work, (*commits, *self.previous))
        for _ in range(_MOST_RUNS):
            folder = Path(mkdtemp(dir=self.work))
            with self.project.reporter.stage("Solving the pip packages"):
                done = self._compile(problem, items, folder)
            timed_out = done.code and self.relay.finish_downloads()
            if self.relay.failures and done.code:
                raise self.relay.failures[0]
            if done.code == 0:
                # packaging.pylock would refuse the whole solution for one old sdist, such as a .tar.bz2.
                entries = tomli.loads((folder / "pylock.toml").read_text(encoding="utf-8")).get("packages", [])
                on_conda = {stub.name for stub in problem.stubs}
                solved = tuple(self._package(problem, items, e) for e in entries if e["name"] not in on_conda)
                if not self._wait_for_wheels(solved, problem.target):
                    self._solved[solved] = problem, items
                    return solved
            elif not (timed_out or self._read_without_building(done.stderr) or self.cutoff.move_on(done.stderr)):
                break
        raise _failure(done, items)

    def dependencies(self, solved: Sequence[PipPackage]) -> dict[str, tuple[str, ...]]:
        """Return what each package of a solution needs. uv says that only in its other output format."""
        covering = [key for key in reversed(self._solved) if set(solved) <= set(key)]
        if not (solved and covering):
            return {}
        found = self._solved[min(covering, key=len)]
        folder = Path(mkdtemp(dir=self.work))
        (folder / "annotated.txt").write_text("".join(f"{p.name}=={p.version}\n" for p in solved if not p.url))
        self._compile(*found, folder, "annotated.txt", "--annotation-style=line").require("listing the dependencies")
        names, needs = {package.name for package in solved}, defaultdict(list)
        for name, parents in re.findall(
            r"(?m)^([\w.-]+)[= ].*# via (.*)", read_text(folder / "annotated.txt", "uv's list")
        ):
            for parent in names & set(parents.split(", ")):
                needs[parent].append(name)
        return {parent: tuple(children) for parent, children in sorted(needs.items())}

    def _wait_for_wheels(self, solved: Sequence[PipPackage], target: Target) -> bool:
        """A compiled package that is older than the Python moves on to its first wheel. Return whether any did."""
        moved = False
        for package in (each for each in solved if self.cutoff.is_preferred and each.from_source and not each.url):
            files = self.others.files_of(package.name)
            if any(wheel_identity(link.url) == (package.name, package.version) for link in files):
                moved |= self.cutoff.move_to_first_wheel(package.name, files, target)
        return moved

    def upload_days(self, packages: Sequence[PipPackage]) -> dict[str, date]:
        links = {package.name: self.files.get(package.filename) for package in packages}
        return {name: link.uploaded for name, link in links.items() if link and link.uploaded}

    def _preferences(self, problem: PipProblem) -> str:
        """Return the versions to keep as an output file, since uv keeps those wherever it can."""
        versions = {package.name: package.version for package in self.previous if not package.url}
        for each in self.spec.locked:
            if each.version and not each.url and applies(each.marker, problem.python, problem.target.platform):
                versions[pypi_name(each.name) if each.conda_build else each.name] = each.version
        valid = (name for name, version in versions.items() if re.fullmatch(VERSION_PATTERN, version, re.VERBOSE))
        packages = [{"name": name, "version": versions[name]} for name in valid if name[0].isalnum()]
        return tomli_w.dumps({"lock-version": "1.0", "created-by": "torchkiln", "packages": packages})

    def _compile(
        self, problem: PipProblem, items: Sequence[PipItem], folder: Path, output: str = "pylock.toml", *options: str
    ) -> ProcessResult:
        direct = [self._direct[item] for item in items if item.url]
        pages = self.others.routed_pages | problem.pages
        for stub in (*problem.stubs, *(each.stub for each in direct if each.stub)):
            pages[stub.name] = [write_stub(folder / "stubs", stub)]
        for name, links in pages.items():
            write_page(folder / "index" / name / "index.html", map(self._for_uv, links))
        (folder / "index").mkdir(exist_ok=True)
        write_page(folder / "links.html", map(self._for_uv, self.others.loose_files(without=pages)))
        # uv decides the first lines first, so what is to move is not held back by a package that could move too.
        items = sorted(items, key=lambda item: item.name not in self.upgraded)
        requirements = [self._direct[item].requirement if item.url else str(item) for item in items]
        inputs = {
            "requirements.in": requirements,
            "limits.in": problem.constraints,
            "build.in": [BUILD_CONSTRAINT],
        }
        for name, lines in inputs.items():
            (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        (folder / "pylock.toml").write_text(self._preferences(problem), encoding="utf-8")
        arguments = [
            *("pip", "compile", "requirements.in", "--constraints", "limits.in", "--build-constraints", "build.in"),
            *("--find-links", "links.html", "--no-sources", "--output-file", output, "--quiet", *options),
            *("--python", sys.executable, "--python-version", problem.python),
            *("--python-platform", problem.target.uv_platform),
            *self.cutoff.uv_options(),
        ]
        metadata: list[dict[str, object]] = [
            {"name": stub.name, "version": stub.version, "requires-dist": stub.requires} for stub in self._unbuildable
        ]
        relayed = [f"{self.relay.address}/simple"] if self.others.general or self.others.relays_pypi else []
        indexes = [(folder / "index").as_uri(), *relayed]
        return run_uv(self.project, arguments, folder, indexes=indexes, metadata=metadata)

    def _for_uv(self, link: Link) -> Link:
        return link if link.url.startswith("file:") else self.relay.relayed(link)

    def _read_without_building(self, output: str) -> bool:
        """Read the metadata of a package that uv failed to build from its files. Return whether that is new.

        The usual cause is a setup.py that imports torch, or that needs the image's Python.
        """
        found = _BUILD_FAILURE.search(output)
        if not found:
            return False
        if found[3]:
            path = _path(found[3])
            failed = [each for each in self._direct.values() if each.path == path and not each.stub]
            self._direct |= {each.item: with_static_metadata(self.project, each) for each in failed}
            return bool(failed)
        name, version = canonicalize_name(found[1]), found[2]
        archive = re.compile(rf".*-{re.escape(version)}\.(tar\.\w+|zip)")
        link = next((link for link in self.others.files_of(name) if archive.fullmatch(link.filename)), None)
        if not link or any((stub.name, stub.version) == (name, version) for stub in self._unbuildable):
            return False
        path = self.relay.download(link)
        stub, _ = static_metadata(trees.unpack(path, Path(mkdtemp(dir=self.work))))
        self._unbuildable.append(Stub(name, version, stub.requires))
        return True

    def _package(self, problem: PipProblem, items: Sequence[PipItem], entry: dict[str, Any]) -> PipPackage:
        name, version = entry["name"], entry.get("version", "0")
        place = entry.get("directory") or entry.get("archive")
        for direct in (self._direct[item] for item in items if item.url):
            if (direct.stub and direct.stub.name == name) or (place and self._locate(place) == direct.path):
                return direct.package.model_copy(update={"name": name, "version": version})
        if vcs := entry.get("vcs"):  # asked for by another package
            address = trees.GitAddress(vcs["url"], vcs["commit-id"], vcs.get("subdirectory", ""))
            return PipPackage(name=name, version=version, url=_stored(str(address), name))
        wheels = {_file_name(wheel): wheel for wheel in entry.get("wheels", ())}
        file = place or wheels.get(problem.target.best_wheel(wheels) or "") or entry.get("sdist")
        if not file or "sha256" not in file.get("hashes", {}):
            raise Unsatisfiable(f"{name} {version} has no file with a sha256 for this target", "pin another version")
        filename = _file_name(file)
        if "url" in file:
            uploaded = file["upload-time"].date() if "upload-time" in file else None
            self.files[filename] = Link(filename, file["url"], file["hashes"]["sha256"], uploaded=uploaded)
        if place:
            served: dict[str, Any] = {"url": _stored(place["url"], name)}
        elif name in problem.pages:
            served = {"index": problem.source}
        else:
            served = self.others.server_of(name, filename)
        return PipPackage(name=name, version=version, filename=filename, sha256=file["hashes"]["sha256"], **served)

    def _locate(self, place: dict[str, Any]) -> Path:
        # uv writes a path from the folder that it ran in, which is one below ours.
        return (self.work / "run" / place["path"]).resolve() if "path" in place else _path(place["url"])


def _stored(url: str, name: str) -> str:
    refuse_secret_query(url, f"another package requires {name} from there")
    return stored_form(url)


def _path(url: str) -> Path:
    return Path(url2pathname(urlsplit(url).path))


def _file_name(file: dict[str, Any]) -> str:
    return file_name(file["url"]) if "url" in file else Path(file["path"]).name


def _failure(done: ProcessResult, items: Sequence[PipItem]) -> KilnError:
    text = re.sub(r"(?m)^\s*(error|cause): ", "", redact(done.stderr)).strip()
    words = set(re.findall(r"[a-z0-9][\w.-]*\w", text))
    named = [
        f"{item.name}{item.specifier} ({item.origin})" for item in items if item.name in words and item.origin.file
    ]
    involved = f": {', '.join(named[:6])}" if named else ""
    if re.search(r"index.* could not be queried|\b40[13] (Unauthorized|Forbidden)", text):
        return Unavailable(f"your PyPI mirror refuses us{involved}", "check its token or password", text[-1500:])
    if "No solution found" in text or "conflicting URLs" in text:
        reasons = text.removeprefix("No solution found when resolving dependencies").strip().lstrip(":").strip()
        reasons = re.sub(r"(?s)\s*hint: .*`--.*", "", reasons)  # advice about uv's own options
        hint = "correct the name, or loosen or remove a pin"
        return Unsatisfiable(f"the pip packages cannot be installed together{involved}", hint, reasons[-1500:])
    if re.search(r"\b404 Not Found", text):
        return Unsatisfiable(
            f"a file that the pip packages need is not there{involved}", "correct its address", text[-1500:]
        )
    if re.search(r"Failed to fetch|Request failed|error sending request", text):
        return Unavailable(f"a package index does not answer{involved}", MIRROR_HINT, text[-1500:])
    return ToolFailed(
        "uv could not solve the pip packages", "", "\n".join(line[:300] for line in redact(done.tail).splitlines())
    )
