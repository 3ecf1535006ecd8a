"""Flavors and torch releases, read from flavors.toml."""

import re
from dataclasses import dataclass, field
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

import tomli
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.catalog.platforms import DEFAULT_PLATFORM, Platform
from torchkiln.system.errors import InputError, suggest

COMPANIONS = ("torchvision", "torchaudio")
CORE = ("torch", *COMPANIONS)
CONDA_NAMES = {"torch": "pytorch", "torchvision": "torchvision", "torchaudio": "torchaudio"}
TRITONS = ("triton", "pytorch-triton", "pytorch-triton-rocm", "triton-rocm")
# Compiled for one variant, so taken from PyTorch's index when torch is.
EXTENSIONS = ("xformers", "torchtext", "torchcodec", "torchao", "torchrec", "torch-tensorrt", "fbgemm-gpu")
# From 13 on, GCC's headers no longer include <cstdint>, which much research code relies on.
USUAL_GCC = 12

# Later ROCm builds leave their libraries to packages that only come as source.
_LAST_SELF_CONTAINED_ROCM = Version("7.2")
_TABLES = tomli.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Variant:
    """One kind of torch build, named as on PyTorch's index: cpu, cu121, rocm6.2."""

    name: str
    platform: Platform = field(default=DEFAULT_PLATFORM, compare=False, repr=False)

    @property
    def cuda(self) -> str | None:
        return f"{self.name[2:-1]}.{self.name[-1]}" if self.name.startswith("cu") else None

    @property
    def rocm(self) -> str | None:
        return self.name.removeprefix("rocm") if self.name.startswith("rocm") else None

    @property
    def vendor(self) -> str:
        return "nvidia" if self.cuda else "amd" if self.rocm else "cpu"

    @property
    def oldest_driver(self) -> str | None:
        driver: str | None = _TABLES["variants"].get(self.name, {}).get("driver")
        return driver

    @property
    def nvcc_targets(self) -> list[int]:
        """Return the numbers of the architectures that this variant's nvcc compiles for."""
        return list(self._nvcc["sm"])

    @property
    def usual_gcc(self) -> int:
        """Return the major version of GCC that compiles this variant's CUDA code, which its nvcc accepts."""
        return min(USUAL_GCC, int(self._nvcc["gcc"]))

    @property
    def _nvcc(self) -> dict[str, Any]:
        rows: dict[str, dict[str, Any]] = _TABLES["nvcc"]
        return next(row for since, row in reversed(rows.items()) if Version(self.cuda or "99") >= Version(since))

    def runs(self, built_for: str) -> bool:
        """Return whether it can load an extension that is built for a variant, or for a major version such as cu12."""
        return self.name == built_for or (self.name[:-1] == built_for and bool(re.fullmatch(r"cu1\d", built_for)))

    def architectures(self, torch: Version) -> list[str]:
        """Return the GPUs that this release was compiled for, or none if that is not known."""
        known = _TABLES["platforms"].get(self.platform.name, _TABLES)["variants"].get(self.name, {}).get("gpus", {})
        return next((gpus.split() for since, gpus in reversed(known.items()) if torch >= Version(since)), [])


@dataclass(frozen=True)
class Flavor:
    """What the user asks for: one variant, or for `rocm` several, best first."""

    name: str
    variants: tuple[Variant, ...]

    @property
    def vendor(self) -> str:
        return self.variants[0].vendor

    @property
    def platform(self) -> Platform:
        return self.variants[0].platform

    @property
    def is_absent(self) -> bool:
        """Return whether the flavor has builds, but none for its platform."""
        return self.listed and not self.series

    @property
    def listed(self) -> bool:
        """Return whether flavors.toml has the flavor. Any other is valid only if PyTorch's index has it."""
        return self.name in FLAVORS

    @property
    def series(self) -> list["Series"]:
        return [series for series in series_for(self.platform) if set(self.variants) & set(series.variants)]


@dataclass(frozen=True)
class Series:
    """The releases of torch that share a minor version."""

    last: Version
    pythons: tuple[str, ...]
    variants: tuple[Variant, ...]
    pypi: Variant

    @property
    def releases(self) -> list[Version]:
        return [Version(f"{self.last.major}.{self.last.minor}.{n}") for n in range(self.last.micro + 1)]


@cache
def series_for(platform: Platform) -> list[Series]:
    rows = _TABLES["platforms"].get(platform.name, _TABLES)["series"]
    return [_series(last, _TABLES["series"][last] | row, platform) for last, row in rows.items()]


def _series(last: str, row: dict[str, str], platform: Platform) -> Series:
    oldest, newest = (Version(end).minor for end in row["python"].split("-"))
    pythons = tuple(f"3.{minor}" for minor in range(oldest, newest + 1))
    variants = tuple(Variant(name, platform) for name in ("cpu", *row["variants"].split()))
    return Series(Version(last), pythons, variants, Variant(row["pypi"], platform))


@cache
def flavors_for(platform: Platform) -> dict[str, Flavor]:
    """Return every listed flavor by its name, with those that are absent on this platform."""
    variants = [Variant(name, platform) for name in _TABLES["variants"]]
    rocm = Flavor("rocm", tuple(variant for variant in variants if variant.rocm))
    return {variant.name: Flavor(variant.name, (variant,)) for variant in variants} | {"rocm": rocm}


SERIES = series_for(DEFAULT_PLATFORM)
FLAVORS = flavors_for(DEFAULT_PLATFORM)
MAIN_FLAVORS = [name for name in FLAVORS if name in ("cpu", "rocm") or re.fullmatch(r"cu(118|1[2-9]\d)", name)]


def find_flavor(name: str, platform: Platform = DEFAULT_PLATFORM) -> Flavor:
    name = name.strip().lower()
    if name in FLAVORS:
        return flavors_for(platform)[name]
    if not re.fullmatch(r"cu(9\d|[1-9]\d\d)|rocm\d+(\.\d+){1,2}", name):
        raise unknown_flavor(name)
    variant = Variant(name, platform)
    if variant.rocm and Version(variant.rocm) > _LAST_SELF_CONTAINED_ROCM:
        message = f"{name} is not supported: its torch wheel does not hold the ROCm libraries"
        raise InputError(message, f"use --flavor rocm, which goes up to rocm{_LAST_SELF_CONTAINED_ROCM}")
    return Flavor(name, (variant,))


def unknown_flavor(name: str, detail: str = "") -> InputError:
    hint = f"{suggest(name, MAIN_FLAVORS)}; `torchkiln flavors --all` lists more"
    return InputError(f"unknown flavor {name!r}", hint, detail)


def release_date(torch: Version) -> date:
    """Return the day of a release. One that the table lacks is newer than all in it."""
    day: date = _TABLES["released"].get(torch.base_version, date.max)
    return day


def series_of(torch: Version, platform: Platform = DEFAULT_PLATFORM) -> Series | None:
    return next((series for series in series_for(platform) if series.last.release[:2] == torch.release[:2]), None)


def companion_range(name: str, torch: Version, *, any_patch: bool = False) -> SpecifierSet:
    """Return the versions of torchvision or torchaudio that go with this torch.

    Outside the table it is left to the companion's own metadata. conda-forge builds a companion
    for a whole series, which is what `any_patch` is for.
    """
    series = series_of(torch)
    if series is None:
        return SpecifierSet()
    rule = _TABLES["series"][str(series.last)][name]
    if rule.startswith("="):
        return SpecifierSet(rule)
    if any_patch:
        return SpecifierSet(f"=={rule}.*")
    exceptions = _TABLES["companion_exceptions"].get(torch.base_version, {})
    return SpecifierSet(exceptions.get(name, f"=={rule}.{torch.micro}"))


def fits_pypi_variant(name: str, version: Version, variant: Variant) -> bool:
    """Return whether PyPI's wheel of torch or a companion, which carries no tag, can be of this variant."""
    if name != "torch":
        return bool(_TABLES["pypi_companions"].get(f"{name} {version}", variant.name) == variant.name)
    series = series_of(version, variant.platform)
    return series is not None and series.pypi == variant
