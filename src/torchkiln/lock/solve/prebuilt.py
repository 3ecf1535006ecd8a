"""Finding published builds of extensions that would otherwise be compiled, for exactly the torch of a lock."""

from collections.abc import Iterator, Sequence
from functools import cache
from urllib.parse import quote, urlsplit

from packaging.version import Version

from torchkiln.catalog.target import Target
from torchkiln.conda.channels import accepts, runs_on
from torchkiln.lock.model import Lock, PipPackage
from torchkiln.lock.solve.partition import OURS, Partition, PublishedBuild
from torchkiln.lock.torch.candidates import Candidate
from torchkiln.net.index import Link, page_links
from torchkiln.project.model import Project
from torchkiln.spec.model import CondaItem, PipItem
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.spec.rewrite import COMMUNITY, variant_in
from torchkiln.spec.rules import PREBUILT
from torchkiln.system.errors import Unavailable

# Makers on GitHub build once for each major version of CUDA. Older releases name the minor one that they used.
_CUDA_TAGS = {"11": ("11", "118"), "12": ("12", "123", "122"), "13": ("13",)}


class PrebuiltFinder:
    """conda-forge's torch takes conda-forge's builds, and a wheel of torch takes wheels. Their ABIs differ."""

    def __init__(self, project: Project, previous: Lock | None) -> None:
        self._project, self._previous = project, previous
        self._silent: set[str] = set()
        self._wheel = cache(self._find_wheel)

    def builds_for(self, partition: Partition, solved: Sequence[PipPackage], target: Target) -> list[PublishedBuild]:
        """Return a build for each source that has one, unless the spec ties the package to one file or server."""
        spec, torch = partition.spec, partition.choice.torch
        tied = {*spec.no_binary, *partition.compiled, *(each.name for each in partition.prebuilt)}
        tied |= {item.name for item in (*spec.pip, *spec.constraints) if item.hashes}
        tied |= {each.name for each in spec.hashed}
        sources = [p for p in solved if p.from_source and p.index == "pypi" and p.name in PREBUILT.keys() - tied]
        found = (
            _on_conda_forge(partition, p)
            if partition.conda_owns_torch
            else self._wheel(p.name, p.version, torch, target)
            for p in sources
        )
        return list(filter(None, found))

    def _find_wheel(self, name: str, version: str, torch: Candidate, target: Target) -> PublishedBuild | None:
        setting = "pyg_wheels" if PREBUILT[name].pyg else "github_wheels"
        server = getattr(self._project.settings, setting)
        if not server or server in self._silent:
            return None
        ask = self._at_pyg if PREBUILT[name].pyg else self._at_github
        try:
            url = self._kept(name, version, torch, target) or next(ask(server, name, version, torch, target), None)
        except Unavailable as error:
            self._silent.add(server)
            self._project.reporter.warn(f'{error.message}; so {name} is compiled ({setting} = "off" stops asking)')
            return None
        return PublishedBuild(name, PipItem(name, "", OURS, url=url), setting) if url else None

    def _kept(self, name: str, version: str, torch: Candidate, target: Target) -> str | None:
        """Return the address in the previous lock, if that was made for the same torch."""
        old = self._previous
        if not (old and name in old.record.prebuilt and old.record.source != COMMUNITY):
            return None
        is_alike = (old.torch_release, old.variant, old.python_series) == (torch.release, torch.variant, target.python)
        same = (p for p in old.record.pip if (p.name, p.version.partition("+")[0]) == (name, version))
        return next((package.url for package in same if is_alike), None)

    def _at_pyg(self, server: str, name: str, version: str, torch: Candidate, target: Target) -> Iterator[str]:
        # From torch 2.0 on, the page of a series' first release serves its later ones.
        first = f"{torch.release.major}.{torch.release.minor}.0"
        for release in dict.fromkeys([str(torch.release), *[first] * (torch.release.major > 1)]):
            page = f"{server}/{quote(f'torch-{release}+{torch.variant.name}.html')}"
            links = page_links(self._project.http, page) if self._exists(page) else []
            fitting = {link.filename: link for link in links if _is_build_of(link, name, version, torch)}
            if best := target.best_wheel(fitting):
                yield fitting[best].url

    def _at_github(self, server: str, name: str, version: str, torch: Candidate, target: Target) -> Iterator[str]:
        python, series = f"cp{target.python.replace('.', '')}", f"{torch.release.major}.{torch.release.minor}"
        tags, abi = f"{python}-{python}-linux_{target.platform.machine}", str(_has_cxx11_abi(torch)).upper()
        for cuda in _CUDA_TAGS.get((torch.variant.cuda or "").partition(".")[0], ()):
            file = f"{name.replace('-', '_')}-{version}+cu{cuda}torch{series}cxx11abi{abi}-{tags}.whl"
            if self._exists(url := f"{server}/{PREBUILT[name].github}/releases/download/v{version}/{quote(file)}"):
                yield url

    def _exists(self, url: str) -> bool:
        with self._project.http.get(url, fail_fast=True, stream=True) as response:
            if not (response.ok or response.status_code in (403, 404)):  # PyG's server says 403 for what it lacks
                raise Unavailable(f"{urlsplit(url).hostname} answers HTTP {response.status_code}", "")
            return response.ok


def server_of(build: PublishedBuild) -> str:
    return urlsplit(build.item.url).hostname or "" if isinstance(build.item, PipItem) else COMMUNITY


def _is_build_of(link: Link, name: str, version: str, torch: Candidate) -> bool:
    listed, release = wheel_identity(link.url) or ("", "0")
    tag = Version(release).local or ""
    is_for_torch = tag in ("", f"pt{torch.release.major}{torch.release.minor}{torch.variant.name}")
    return is_for_torch and (listed, Version(release).public) == (name, version)


def _has_cxx11_abi(torch: Candidate) -> bool:
    """Return whether PyTorch's wheel has the new C++ ABI. All have since 2.7, and in 2.6 those for CUDA 12.6 do."""
    series = torch.release.release[:2]
    return series > (2, 6) or torch.variant.platform.machine != "x86_64" or torch.variant.name == "cu126"


def _on_conda_forge(partition: Partition, package: PipPackage) -> PublishedBuild | None:
    name, torch = PREBUILT[package.name].conda, partition.choice.torch
    for record in sorted(partition.channels.records([name])[name], key=lambda record: -record.build_number):
        needs = {dependency.split()[0] for dependency in record.depends}
        is_for_cuda = bool(needs & {"cuda-version", "cudatoolkit"})
        if (
            f"/{COMMUNITY}/" in record.url
            and str(record.version) == package.version
            and runs_on(record, partition.choice.python)
            and all(accepts(record, each, str(torch.version)) for each in ("pytorch", "libtorch"))
            and variant_in(str(record.build)) in (None, torch.variant.name)
            and is_for_cuda == bool(torch.variant.cuda)
            and accepts(record, "cuda-version", torch.variant.cuda or "0")
        ):
            return PublishedBuild(package.name, CondaItem(name, f"=={record.version}", OURS, str(record.build)))
    return None
