"""Building a lock into a SIF, from layers."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torchkiln.assets import CONTAINERS
from torchkiln.conda.toolchain import toolchain
from torchkiln.files import overwrite, remove_tree
from torchkiln.image import assemble
from torchkiln.image.base.root import adapt_base, check_base, unpack_base
from torchkiln.image.formats import linker_cache
from torchkiln.image.formats.squashfs.codec import Codec
from torchkiln.image.formats.squashfs.layer import Layer, write_layer
from torchkiln.image.manifest import PREFIX, Manifest
from torchkiln.image.outputs import sif
from torchkiln.image.packages import contents
from torchkiln.image.packages.layers import LayerMaker
from torchkiln.image.packages.staging import Staging
from torchkiln.image.plan import BuildPlan
from torchkiln.project import Project


def build_sif(project: Project, plan: BuildPlan, work: Path, store: Path, target: Path, *, offline: bool) -> Manifest:
    """`store` is the folder of cached layers."""
    assert plan.compress
    codec = Codec(toolchain(project, offline=offline) / "lib", plan.compress)
    other_root = work / "base"
    if plan.base:
        unpack_base(project, plan.base, other_root, offline=offline)
        check_base(project, other_root, plan.base.label, plan.lock)
        adapt_base(other_root)
    wheels = _wheels_from_source(project, plan, work / "whole", offline)
    packages = LayerMaker(project, plan, codec, work, store, offline).make(wheels)
    layers = list(packages.values())

    top = work / "top"
    manifest = plan.manifest(contents.of_layers(packages, plan.python_series))
    sbom = assemble.add_records(top / PREFIX.relative_to("/"), plan, manifest)
    items = sif.describe((other_root if plan.base else CONTAINERS / "root") / ".singularity.d", top, manifest, sbom)
    with ThreadPoolExecutor(project.jobs) as pool:
        if plan.base:
            with project.reporter.stage("Compressing the base"):
                layers.insert(0, write_layer(other_root, work / "base.layer", codec, pool, {}))
        else:
            overwrite(top / linker_cache.CACHE_FILE, _linker_cache(layers))
        layers.append(write_layer(top, work / "top.layer", codec, pool, {}))
    sif.pack_sif(project, layers, codec, items, manifest.id, target)
    return manifest


def _wheels_from_source(project: Project, plan: BuildPlan, work: Path, offline: bool) -> dict[str, Path]:
    """They may need torch and the image's compiler, so the whole environment is unpacked for them."""
    if not any(package.from_source for package in plan.lock.record.pip):
        return {}
    staging = Staging.for_image(work, plan.python_series)
    wheels = assemble.install(project, plan, staging, offline=offline)
    remove_tree(staging.root)
    return wheels


def _linker_cache(layers: list[Layer]) -> bytes:
    names: dict[str, list[str]] = {folder: [] for folder in linker_cache.FOLDERS}
    for layer in layers:
        for folder, _, name in (entry.path.rpartition("/") for entry in layer.entries):
            if folder in names:
                names[folder].append(name)
    return linker_cache.linker_cache(names.__getitem__)
