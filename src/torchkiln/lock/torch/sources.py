"""What each source of torch offers for a flavor."""

from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial

from packaging.version import InvalidVersion, Version

from torchkiln.catalog.flavors import CONDA_NAMES, CORE, EXTENSIONS, TRITONS, Flavor, Variant
from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.catalog.target import PYTHONS, Target
from torchkiln.conda.channels import Channels, ranges_of, runs_on
from torchkiln.lock.torch.candidates import Candidate
from torchkiln.lock.torch.family import is_variants_own
from torchkiln.lock.validation import conda_variant, wheel_fits
from torchkiln.net.index import Link, project_links
from torchkiln.project.model import Project
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.system.errors import Unavailable
from torchkiln.system.tasks import in_parallel

TITLES = {"pytorch": "PyTorch's index", "pypi": "PyPI", "conda-forge": "conda-forge"}
"""`auto` tries the sources in this order."""


def index_address(project: Project, source: str, variant: Variant) -> str:
    return f"{project.settings.torch_index}/{variant.name}" if source == "pytorch" else project.mirrors.pip_index


def list_candidates(
    project: Project, source: str, flavor: Flavor, channels: Channels, as_of: date | None
) -> list[Candidate]:
    if source == "conda-forge":
        candidates = list(_conda_candidates(channels, flavor)) if flavor.vendor != "amd" else []
    elif source == "pypi":
        known = any(series.pypi in flavor.variants for series in flavor.series)
        candidates = _wheel_candidates(project, source, flavor.variants[0]) if known else []
    else:
        # One variant goes first, so that a silent index costs one time-out.
        candidates = _wheel_candidates(project, source, flavor.variants[0])
        others = [partial(_wheel_candidates, project, source, variant) for variant in flavor.variants[1:]]
        candidates += [candidate for found in in_parallel(others, 8) for candidate in found]
    return _released_by(project, candidates, as_of) if as_of else candidates


def family_links(project: Project, variant: Variant) -> dict[str, list[Link]]:
    """Return what PyTorch's index has of Triton and the like. Its stale copies of other packages are never read."""
    index, names = index_address(project, "pytorch", variant), TRITONS + EXTENSIONS
    pages = in_parallel([partial(project_links, project.http, index, name, hides_absence=True) for name in names], 8)
    return {name: links for name, links in zip(names, pages, strict=True) if links}


def _wheel_candidates(project: Project, source: str, variant: Variant) -> list[Candidate]:
    candidates: list[Candidate] = []
    index = index_address(project, source, variant)
    for name in CORE:
        by_version: dict[Version, dict[str, Link]] = {}
        for link in project_links(project.http, index, name, fail_fast=True, hides_absence=source == "pytorch"):
            if (wheel := wheel_identity(link.url)) and not (source == "pytorch" and _may_lack_cuda(link, variant)):
                by_version.setdefault(Version(wheel[1]), {})[link.filename] = link
        for version, links in by_version.items():
            if not version.is_prerelease and wheel_fits(name, version, variant, source):
                for python in PYTHONS:
                    if best := Target(project.platform, python, project.settings.glibc).best_wheel(links):
                        candidates.append(Candidate(name, version, variant, python, links[best]))
        if not candidates:
            break
    return candidates


def _may_lack_cuda(link: Link, variant: Variant) -> bool:
    """Return whether a wheel for Arm has neither a CUDA variant's tag nor a place in its folder."""
    is_for_arm_gpus = bool(variant.cuda) and variant.platform != DEFAULT_PLATFORM
    return is_for_arm_gpus and "+" not in link.filename and not is_variants_own(link, variant)


def _conda_candidates(channels: Channels, flavor: Flavor) -> Iterator[Candidate]:
    variant = flavor.variants[0]
    listed = channels.records(CONDA_NAMES.values())
    for name, conda_name in CONDA_NAMES.items():
        records = [record for record in listed[conda_name] if "/conda-forge/" in record.url]
        for text in {str(record.version) for record in records}:
            try:
                version = Version(text)
            except InvalidVersion:
                continue
            for python in PYTHONS:
                built = [r for r in records if str(r.version) == text and runs_on(r, python)]
                right = [r for r in built if conda_variant(name, str(r.build), r.depends) == variant]
                if right and not version.is_prerelease:
                    best = str(max(right, key=lambda record: record.build_number).build)
                    # The solver may choose among the builds, unless the name lumps in another variant's.
                    stem = best.partition("py")[0].partition("_mkl")[0].partition("_generic")[0].rstrip("_")
                    mixed = any(str(r.build).startswith(stem) for r in built if r not in right)
                    torches = frozenset(",".join(ranges_of(record, "pytorch")) for record in right)
                    yield Candidate(
                        name, version, variant, python, build=best if mixed else f"{stem}*", torches=torches
                    )


def _released_by(project: Project, candidates: Sequence[Candidate], as_of: date) -> list[Candidate]:
    """Return the candidates that PyPI had by a date. Only PyPI dates its files, and the others follow within days."""
    released = set()
    for name in {candidate.name for candidate in candidates}:
        links = project_links(project.http, project.mirrors.pip_index, name)
        if links and not any(link.uploaded for link in links):
            message = "--as-of needs upload dates, and your PyPI mirror gives none"
            raise Unavailable(message, "lock on a machine that reaches PyPI itself")
        released |= {wheel_identity(link.url) for link in links if link.uploaded and link.uploaded <= as_of}
    return [candidate for candidate in candidates if (candidate.name, str(candidate.release)) in released]
