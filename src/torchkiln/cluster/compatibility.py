"""Whether a build can work on a site's GPUs, driver and runtime."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.version import Version

from torchkiln.catalog.flavors import MAIN_FLAVORS, Flavor, Variant, find_flavor, flavors_for
from torchkiln.catalog.gpu_architectures import architecture_of, runs_on, vendor_of
from torchkiln.catalog.platforms import DEFAULT_PLATFORM, Platform, find_platform
from torchkiln.image.manifest import Manifest
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.project.sites import Site, find_site, target_platform
from torchkiln.system.errors import InputError

_VENDORS = {"nvidia": "NVIDIA", "amd": "AMD"}
# Those that serve the most GPUs and drivers come first.
_PREFERRED = ("cu126", "cu128", "cu130", "cu132", "cu124", "cu121", "cu118", "rocm")


@dataclass(frozen=True)
class Problem:
    message: str
    fix: str


@dataclass(frozen=True)
class Placement:
    """Where a job may land."""

    site: Site
    partition: str
    gpu_type: str = ""
    platform: Platform = DEFAULT_PLATFORM
    """Flavors are suggested for this platform."""

    @property
    def gpus(self) -> dict[str, str]:
        """Return the GPUs of a known architecture. A type that the profile lacks is judged by its name."""
        known = self.site.gpus_in(self.partition) or {}
        if self.gpu_type:
            known = {self.gpu_type: known.get(self.gpu_type) or architecture_of(self.gpu_type)}
        return {name: gpu for name, gpu in known.items() if gpu}


def find_placement(project: Project, site: str, gpu_type: str = "", platform: str = "") -> Placement:
    profile = find_site(project, site)
    gpu_type = profile.gpu_aliases.get(gpu_type, gpu_type)
    return Placement(profile, profile.partition_for(gpu_type), gpu_type, target_platform(project, profile, platform))


def incompatibility_reason(place: Placement, variant: Variant, torch: Version) -> str:
    """Return why this torch cannot use the GPUs there, or nothing if we know of no reason."""
    site, gpus = place.site, place.gpus
    if variant.vendor == "cpu":
        return ""
    if gpus and variant.vendor not in map(vendor_of, gpus.values()):
        theirs = _VENDORS[vendor_of(next(iter(gpus.values())))]
        return f"{variant.name} is for {_VENDORS[variant.vendor]} GPUs, and those of {site.title} are {theirs}'s"
    if site.driver and variant.oldest_driver and Version(site.driver) < Version(variant.oldest_driver):
        return f"{variant.name} needs driver {variant.oldest_driver}, and {site.title} has {site.driver}"
    if unserved := [f"{name or 'GPU'} ({gpu})" for name, gpu in gpus.items() if not _serves(variant, torch, gpu)]:
        return f"torch {torch} for {variant.name} has no code for the {' or '.join(unserved)} of {site.title}"
    return ""


def flavor_incompatibility(place: Placement, flavor: Flavor) -> str:
    """Return what stands against a flavor's newest release, or nothing if some release will do."""
    if flavor.is_absent:
        return f"PyTorch has no {flavor.name} build for {flavor.platform.name}"
    builds = [(v, series.last) for series in reversed(flavor.series) for v in flavor.variants if v in series.variants]
    objections = [incompatibility_reason(place, *build) for build in builds or [(flavor.variants[0], Version("0"))]]
    return objections[0] if all(objections) else ""


def best_flavors(place: Placement) -> list[str]:
    """Return the flavors whose newest release suits the site. There are none if its GPUs are not known."""
    names = dict.fromkeys((*_PREFERRED, *MAIN_FLAVORS)) if place.gpus else {}
    newest = {name: _newest(flavors_for(place.platform)[name]) for name in names if name != "cpu"}
    return [
        name
        for name, build in newest.items()
        if build[0].architectures(build[1]) and not incompatibility_reason(place, *build)
    ]


def torch_problems(place: Placement, variant: Variant, torch: Version) -> Iterator[Problem]:
    if message := incompatibility_reason(place, variant, torch):
        yield Problem(message, _remedy(place, variant, torch))


def flavor_problems(place: Placement, flavor: Flavor) -> Iterator[Problem]:
    if message := flavor_incompatibility(place, flavor):
        yield Problem(message, _remedy(place, *_newest(flavor)))


def platform_problems(site: Site, platform: Platform, flavor: str) -> Iterator[Problem]:
    if site.platform not in ("", platform.name):
        option = "" if find_flavor(flavor, find_platform(site.platform)).is_absent else f" --flavor {flavor}"
        yield Problem(
            f"the image is for {platform.name} CPUs, and those of {site.title} are {site.platform}",
            f"build one for them: torchkiln build{option} --platform {site.platform}",
        )


def format_problems(site: Site, output: type[Image], compress: str | None) -> Iterator[Problem]:
    if output.kind == "docker":
        yield Problem("a cluster's nodes do not run Docker images", "build it with --format sif")
    elif output.has_base and site.runtime == "env":
        yield Problem(f"{site.title} has no container runtime", "build a plain environment: --format env")
    elif output.keeps_compression and compress == "zstd" and site.runtime == "singularity" and not site.zstd:
        yield Problem(f"{site.title} runs SingularityCE, which cannot open zstd", "build it with --compress gzip")


def image_problems(place: Placement, image: Image, *, on_gpus: bool = True) -> Iterator[Problem]:
    if manifest := image.manifest:
        platform = find_platform(manifest.platform)
        yield from platform_problems(place.site, platform, manifest.flavor)
        if on_gpus and place.site.platform in ("", platform.name):
            variant = Variant(manifest.variant, platform)
            yield from torch_problems(replace(place, platform=platform), variant, manifest.torch.release)
            yield from extension_problems(place, manifest)
        yield from format_problems(place.site, type(image), manifest.compress)


def extension_problems(place: Placement, manifest: Manifest) -> Iterator[Problem]:
    """Yield the packages compiled here that lack code for the GPUs. A prebuilt wheel may do without its kernels."""
    gpus = {name: gpu for name, gpu in place.gpus.items() if vendor_of(gpu) == Variant(manifest.variant).vendor}
    for package in manifest.compiled_here:
        code = manifest.gpu_code.get(package)
        if code and (unserved := {name: gpu for name, gpu in gpus.items() if not runs_on(code, gpu)}):
            listed = " or ".join(f"{name or 'GPU'} ({gpu})" for name, gpu in unserved.items())
            wanted = ",".join(dict.fromkeys([*manifest.gpu_arch, *unserved.values()]))
            served = " or ".join(name for name in gpus if name and name not in unserved)
            yield Problem(
                f"{package} has no code for the {listed} of {place.site.title}; it is built for {' '.join(code)}",
                f"{manifest.rebuild_command} --gpu-arch {wanted}"
                + (f", or ask for --gpu-type {served}" if served else ""),
            )


def refuse(problems: list[Problem]) -> None:
    if problems:
        fixes = "; ".join(dict.fromkeys(problem.fix for problem in problems))
        message = "\n".join(dict.fromkeys(problem.message for problem in problems))
        raise InputError(message, f"{fixes}. To go on all the same, give --no-check")


def _remedy(place: Placement, variant: Variant, torch: Version) -> str:
    flavors = best_flavors(place) or [
        name for name in _PREFERRED if not flavor_incompatibility(place, flavors_for(place.platform)[name])
    ]
    fixes = [f"{', '.join(flavors)} would work: torchkiln build --flavor {flavors[0]}"] if flavors else []
    types = [
        name
        for name in place.gpus
        if name and not incompatibility_reason(replace(place, gpu_type=name), variant, torch)
    ]
    if types:
        fixes.append(f"ask for --gpu-type {' or '.join(types)}")
    return ", or ".join(fixes) or "no GPU flavor is known to work there"


def _newest(flavor: Flavor) -> tuple[Variant, Version]:
    for series in reversed(flavor.series):
        return next(variant for variant in flavor.variants if variant in series.variants), series.last
    return flavor.variants[0], Version("0")


def _serves(variant: Variant, torch: Version, gpu: str) -> bool:
    compiled = variant.architectures(torch)
    return vendor_of(gpu) == variant.vendor and (not compiled or runs_on(compiled, gpu))
