"""Completing the pages of Triton and the extensions on PyTorch's index, which are partial and have no release dates."""

from collections.abc import Sequence
from dataclasses import replace

from packaging.version import Version

from torchkiln.catalog.flavors import EXTENSIONS, TRITONS, Variant, series_of
from torchkiln.net.index import Link
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.spec.rules import PAIRINGS

_WITHOUT_GPU_CODE = ("torchtext",)


def lacking_wheels(
    name: str, page: Sequence[Link], on_pypi: Sequence[Link], torch: Version, variant: Variant
) -> list[Link]:
    """Return PyPI's wheels of the releases that a page lacks, if they can run with this torch."""
    listed = {_release(link) for link in page}
    lacking = {link: release for link in on_pypi if (release := _release(link)) and release not in listed}
    if name in _WITHOUT_GPU_CODE:
        return list(lacking)
    series = series_of(torch, variant.platform)
    if name not in EXTENSIONS or name in PAIRINGS or not (series and variant.runs(series.pypi.name[:-1])):
        return []
    # A release after the variant's last build must not win over the builds that were made for it.
    last = max(filter(None, (_release(link) for link in page if is_variants_own(link, variant))), default=None)
    return [link for link, release in lacking.items() if not last or release < last]


def with_release_dates(name: str, page: Sequence[Link], on_pypi: Sequence[Link], variant: Variant) -> list[Link]:
    """Return a page's links with PyPI's dates. The page's own say when a file was last copied, which is later."""
    if name in TRITONS and variant.vendor != "cpu":  # torch pins it, and has been chosen by its date already
        return [replace(link, uploaded=None) for link in page]
    latest_first = sorted(((link.uploaded, link) for link in on_pypi if link.uploaded), key=lambda each: each[0])[::-1]
    dates = {_release(link): uploaded for uploaded, link in latest_first if _release(link)}
    return [replace(link, uploaded=dates.get(_release(link), link.uploaded)) for link in page]


def is_variants_own(link: Link, variant: Variant) -> bool:
    """Return whether a file is in the variant's folder. Every page also lists the files at the index's root."""
    return link.url.split("/")[-2] == variant.name


def _release(link: Link) -> Version | None:
    wheel = wheel_identity(link.url)
    return Version(Version(wheel[1]).public) if wheel else None
