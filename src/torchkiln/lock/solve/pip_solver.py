"""Solving the pip side with uv."""

import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import tomli
import tomli_w
from packaging.version import VERSION_PATTERN

from torchkiln.lock.attempt import Outcome, PipProblem, Solution
from torchkiln.lock.conflict import Conflict, Kind, read_uv_failure
from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.index_relay import IndexRelay
from torchkiln.lock.solve.local_index import Stub, write_page, write_stub
from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.lock.solve.source_packages import DirectRequirement, obtain, static_metadata, with_static_metadata
from torchkiln.net import trees
from torchkiln.net.index import Link
from torchkiln.net.urls import file_name, refuse_secret_query, stored_form
from torchkiln.project.model import Project
from torchkiln.project.uv import BUILD_CONSTRAINT, run_uv
from torchkiln.spec.model import LockedVersion, PipItem, Spec, applies
from torchkiln.spec.rules import PREBUILT, is_the_flavors, pypi_name
from torchkiln.system.errors import Unavailable, Unsatisfiable
from torchkiln.system.process import ProcessResult


@dataclass
class PipSolver:
    project: Project
    work: Path
    others: OtherIndexes
    relay: IndexRelay
    locked: Sequence[LockedVersion] = ()
    """These are the versions of another tool's lock."""
    upgraded: frozenset[str] = frozenset()
    spec: Spec = field(default_factory=Spec)
    """Its hashes, and its choices between wheels and sources, decide among a release's files."""
    files: dict[str, Link] = field(default_factory=dict)
    """These are the files that have been chosen, by their names."""
    _direct: dict[PipItem, DirectRequirement] = field(default_factory=dict)
    _unbuildable: list[Stub] = field(default_factory=list)
    _answers: list[tuple[PipProblem, Outcome]] = field(default_factory=list)
    _needs: list[tuple[Solution, dict[str, tuple[str, ...]]]] = field(default_factory=list)
    _indexes: dict[str, Path] = field(default_factory=dict)

    def solve(self, problem: PipProblem) -> Outcome:
        """Return uv's solution or its conflict. uv runs once, or not at all if it has had this very problem before."""
        if known := next((outcome for asked, outcome in self._answers if asked == problem), None):
            return known
        items = [item for item in problem.items if applies(item.marker, problem.python, problem.target.platform)]
        try:
            outcome = self._solve(replace(problem, items=items)) if items else Solution(problem)
        except Unsatisfiable as error:
            outcome = Conflict(Kind.PIP, error)
        if isinstance(outcome, Solution) or outcome.kind is not Kind.UNFINISHED:
            self._answers.append((problem, outcome))
        return outcome

    def _solve(self, problem: PipProblem) -> Outcome:
        for item in (item for item in problem.items if item.url and item not in self._direct):
            urls = [each.url for each in self.locked if trees.is_git(each.url) and each.name == item.name]
            commits = [PipPackage(name=item.name, version="", url=url, asked=item.url) for url in urls]
            self._direct[item] = obtain(self.project, item, self.work, (*commits, *problem.kept))
        folder = Path(mkdtemp(dir=self.work))
        with self.project.reporter.stage("Solving the pip packages"):
            done = self._compile(problem, folder, "pylock.toml", "--quiet")
        if done.code:
            return self._conflict(read_uv_failure(done, problem.items))
        # packaging.pylock would refuse the whole solution for one old sdist, such as a .tar.bz2.
        entries = tomli.loads((folder / "pylock.toml").read_text(encoding="utf-8")).get("packages", [])
        on_conda = {stub.name for stub in problem.stubs}
        solved = tuple(self._package(problem, entry) for entry in entries if entry["name"] not in on_conda)
        for_want_of_a_wheel = (p for p in solved if p.from_source and not (p.url or p.name in self.spec.no_binary))
        files = {p.name: list(self.others.files_of(p.name)) for p in for_want_of_a_wheel}
        return Solution(problem, solved, files)

    def _conflict(self, conflict: Conflict) -> Conflict:
        """Return uv's conflict, marked as unfinished if uv only lacked something that can be had."""
        timed_out = self.relay.finish_downloads()
        if self.relay.failures:
            raise self.relay.failures[0]
        if timed_out or (conflict.unbuilt and self._read_without_building(*conflict.unbuilt)):
            return replace(conflict, kind=Kind.UNFINISHED)
        if isinstance(conflict.error, Unavailable):
            raise conflict.error
        return conflict

    def dependencies(self, solution: Solution) -> dict[str, tuple[str, ...]]:
        """Return what each package of a solution needs. uv says that only in its other output format."""
        if solution.pip and not any(known is solution for known, _ in self._needs):
            self._needs.append((solution, self._list_dependencies(solution)))
        return next((needs for known, needs in self._needs if known is solution), {})

    def is_known_to_allow(self, solution: Solution, items: Sequence[PipItem]) -> bool:
        """Return whether uv's cache alone shows that these items fit a solution, with none of its versions changed."""
        return self._list_from_cache(solution, items) is not None

    def _list_from_cache(self, solution: Solution, items: Sequence[PipItem] = ()) -> ProcessResult | None:
        """List a solution with further items, without asking a mirror again for each page. Return None if uv cannot."""
        if self.others.is_relayed:  # offline, uv would pass over the relay and take PyPI's package of the same name
            return None
        # Without the pins, it would put another version in the place of one that it has not cached.
        limits = [*solution.problem.constraints, *_pins(solution)]
        problem = replace(solution.problem, items=[*solution.problem.items, *items], constraints=limits)
        done = self._list(replace(solution, problem=problem), "--offline")
        return None if done.code else done

    def _list(self, solution: Solution, *options: str) -> ProcessResult:
        """Have uv print a solution again, with what needs each package."""
        folder = Path(mkdtemp(dir=self.work))
        (folder / "annotated.txt").write_text("\n".join(_pins(solution)))
        return self._compile(solution.problem, folder, "annotated.txt", "--annotation-style=line", *options)

    def _list_dependencies(self, solution: Solution) -> dict[str, tuple[str, ...]]:
        done = self._list_from_cache(solution) or self._list(solution).require("listing the dependencies")
        needs = defaultdict(list)
        for name, parents in re.findall(r"(?m)^([\w.-]+)[= ].*# via (.*)", done.stdout):
            for parent in solution.wheels.keys() & parents.split(", "):
                needs[parent].append(name)
        return {parent: tuple(children) for parent, children in sorted(needs.items())}

    def _preferences(self, problem: PipProblem) -> str:
        """Return the versions to keep as an output file, since uv keeps those wherever it can."""
        versions = {package.name: package.version for package in problem.kept if not package.url}
        # A published build is kept by keeping the release whose source it stands for.
        versions |= {p.name: p.version.partition("+")[0] for p in problem.kept if p.url and p.name in PREBUILT}
        for each in self.locked:
            if each.version and not each.url and applies(each.marker, problem.python, problem.target.platform):
                versions[pypi_name(each.name) if each.conda_build else each.name] = each.version
        valid = (name for name, version in versions.items() if re.fullmatch(VERSION_PATTERN, version, re.VERBOSE))
        packages = [{"name": name, "version": versions[name]} for name in valid if name[0].isalnum()]
        return tomli_w.dumps({"lock-version": "1.0", "created-by": "torchkiln", "packages": packages})

    def _compile(self, problem: PipProblem, folder: Path, output: str, *options: str) -> ProcessResult:
        direct = [self._direct[item] for item in problem.items if item.url]
        loose = self.others.own_loose_pages(problem.target, problem.items)
        pages = {name: links for name, links in loose.items() if not is_the_flavors(name)}
        pages |= {**self.others.routed_pages, **problem.pages}
        stubs = [*problem.stubs, *(each.stub for each in direct if each.stub)]
        listed = {*pages, *(stub.name for stub in stubs)}
        write_page(folder / "links.html", map(self._for_uv, self.others.loose_files(without=listed)))
        # uv decides the first lines first, so what is to move is not held back by a package that could move too.
        items = sorted(problem.items, key=lambda item: item.name not in self.upgraded)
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
            *("--find-links", "links.html", "--no-sources", "--output-file", output, *options),
            *("--python", sys.executable, "--python-version", problem.python),
            *("--python-platform", problem.target.uv_platform),
            *problem.cutoff.uv_options(),
            *(f"--only-binary={name}" for name in self.spec.only_binary),
            *(f"--no-binary={name}" for name in self.spec.no_binary if self.spec.only_binary),
        ]
        metadata: list[dict[str, object]] = [
            {"name": stub.name, "version": stub.version, "requires-dist": stub.requires} for stub in self._unbuildable
        ]
        relayed = [f"{self.relay.address}/simple"] if self.others.is_relayed else []
        indexes = [self._local_index(pages, stubs).as_uri(), *relayed]
        return run_uv(self.project, arguments, folder, indexes=indexes, metadata=metadata)

    def _local_index(self, pages: Mapping[str, Sequence[Link]], stubs: Sequence[Stub]) -> Path:
        """Return a folder with these pages. Equal pages share one, since uv caches their metadata by its address."""
        if (key := repr((pages, stubs))) not in self._indexes:
            folder = Path(mkdtemp(dir=self.work))
            (folder / "index").mkdir()
            for name, links in {**pages, **{stub.name: [write_stub(folder / "stubs", stub)] for stub in stubs}}.items():
                write_page(folder / "index" / name / "index.html", map(self._for_uv, links))
            self._indexes[key] = folder / "index"
        return self._indexes[key]

    def _for_uv(self, link: Link) -> Link:
        return link if link.url.startswith("file:") else self.relay.relayed(link)

    def _read_without_building(self, name: str, version: str) -> bool:
        """Read the metadata of a package that uv failed to build from its files. Return whether that is new.

        The usual cause is a setup.py that imports torch, or that needs the image's Python.
        """
        if not version:
            failed = [each for each in self._direct.values() if each.path == _path(name) and not each.stub]
            self._direct |= {each.item: with_static_metadata(self.project, each) for each in failed}
            return bool(failed)
        archive = re.compile(rf".*-{re.escape(version)}\.(tar\.\w+|zip)")
        link = next((link for link in self.others.files_of(name) if archive.fullmatch(link.filename)), None)
        if not link or any((stub.name, stub.version) == (name, version) for stub in self._unbuildable):
            return False
        path = self.relay.download(link)
        stub, _ = static_metadata(trees.unpack(path, Path(mkdtemp(dir=self.work))))
        self._unbuildable.append(Stub(name, version, stub.requires))
        return True

    def _package(self, problem: PipProblem, entry: dict[str, Any]) -> PipPackage:
        name, version = entry["name"], entry.get("version", "0")
        place = entry.get("directory") or entry.get("archive")
        for direct in (self._direct[item] for item in problem.items if item.url):
            if (direct.stub and direct.stub.name == name) or (place and self._locate(place) == direct.path):
                return direct.package.model_copy(update={"name": name, "version": version})
        if vcs := entry.get("vcs"):  # asked for by another package
            address = trees.GitAddress(vcs["url"], vcs["commit-id"], vcs.get("subdirectory", ""))
            return PipPackage(name=name, version=version, url=_stored(str(address), name))
        file = place or self._best_file(problem, entry)
        if not file or "sha256" not in file.get("hashes", {}):
            raise Unsatisfiable(f"{name} {version} has no file with a sha256 for this target", "pin another version")
        filename = _file_name(file)
        if "url" in file:
            uploaded = file["upload-time"].date() if "upload-time" in file else None
            self.files[filename] = Link(filename, file["url"], file["hashes"]["sha256"], uploaded=uploaded)
        if place:
            served: dict[str, Any] = {"url": _stored(place["url"], name)}
        elif name in problem.pages and filename not in problem.borrowed:
            served = {"index": problem.source}
        else:
            served = self.others.server_of(name, filename)
        return PipPackage(name=name, version=version, filename=filename, sha256=file["hashes"]["sha256"], **served)

    def _best_file(self, problem: PipProblem, entry: dict[str, Any]) -> dict[str, Any] | None:
        """Return the best wheel or else the source. The files that the spec allows come before all others."""
        lines = [item for item in (*problem.items, *self.spec.constraints) if item.name == entry["name"]]
        hashes = {each for item in lines for each in item.hashes}
        files = [*entry.get("wheels", ()), *([entry["sdist"]] if "sdist" in entry else [])]
        allowed = files[-1:] if entry["name"] in self.spec.no_binary else files
        allowed = [each for each in allowed if f"sha256:{each.get('hashes', {}).get('sha256')}" in hashes] or allowed
        by_name = {_file_name(each): each for each in allowed}
        best = problem.target.best_wheel([name for name in by_name if name.endswith(".whl")])
        return by_name[best] if best else entry.get("sdist")

    def _locate(self, place: dict[str, Any]) -> Path:
        # uv writes a path from the folder that it ran in, which is one below ours.
        return (self.work / "run" / place["path"]).resolve() if "path" in place else _path(place["url"])


def _pins(solution: Solution) -> list[str]:
    return [f"{package.name}=={package.version}" for package in solution.pip if not package.url]


def _stored(url: str, name: str) -> str:
    refuse_secret_query(url, f"another package requires {name} from there")
    return stored_form(url)


def _path(url: str) -> Path:
    return Path(url2pathname(urlsplit(url).path))


def _file_name(file: dict[str, Any]) -> str:
    return file_name(file["url"]) if "url" in file else Path(file["path"]).name
