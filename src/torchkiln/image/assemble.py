"""The one assembler. It turns a plan's packages into layers, and every output is made from those."""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from torchkiln.conda.install import conda_artifact, install_conda, limit_threads
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.conda.toolchain import toolchain
from torchkiln.image.assembly import BASE_LAYER, OWN_LAYER, RECORDS_LAYER, Assembly
from torchkiln.image.base.builtin import (
    BASE_PREFIX,
    arrange_system,
    base_packages,
    compiler_links,
    remove_unused,
    unused_patterns,
)
from torchkiln.image.base.checks import check_base
from torchkiln.image.base.root import unpack_base
from torchkiln.image.compile.sources import SourceLayers
from torchkiln.image.formats import linker_cache
from torchkiln.image.formats.squashfs.codec import Codec
from torchkiln.image.formats.squashfs.layer import Layer, write_layer
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.manifest import BENCH_WITH_SELFTEST, ENVIRONMENT, MANIFEST_FILE, PREFIX, RECORDS, Manifest
from torchkiln.image.packages import contents
from torchkiln.image.packages.clashes import settle_clashes, without
from torchkiln.image.packages.layers import LayerMaker, LayerSource
from torchkiln.image.packages.page_size import page_size_cautions
from torchkiln.image.packages.shipped import write_files
from torchkiln.image.packages.staging import Staging
from torchkiln.image.packages.variables import activation_files
from torchkiln.image.packages.wheels import install_wheel
from torchkiln.image.plan import INPUTS_FILE, BuildPlan
from torchkiln.image.sbom import SBOM_FILE, render_sbom
from torchkiln.lock.artifacts import pip_artifact
from torchkiln.project.model import Project
from torchkiln.system.cache import Bucket
from torchkiln.system.files import sha256

_DEFINITION = f"Bootstrap: scratch\n# Assembled by torchkiln from the locks in /{RECORDS}/lock.\n"


def build_image(project: Project, plan: BuildPlan, *, offline: bool) -> None:
    plan.output.check_host(plan.lock)
    with project.cache.lock_path(plan.path), project.cache.scratch() as work:
        if not plan.output.open(plan.path).is_whole:  # the process that we waited for may have built it
            plan.output.build(project, partial(assemble, project, plan, work.resolve(), offline=offline), plan.path)


def assemble(
    project: Project,
    plan: BuildPlan,
    work: Path,
    hand_over: Callable[[Layer], None] = lambda layer: None,
    *,
    offline: bool,
    cached: bool = True,
    redo: Manifest | None = None,
) -> Assembly:
    """Build the plan's layers, or reuse the `cached` ones, and lay them over each other.

    `hand_over` gets the packages' layers as early as it can, the largest first, unless a package comes as source.

    `redo` is the manifest of an image that is being verified. What the locks do not pin is left out then: another
    base, and packages that come as source.
    """
    limit_threads(project.jobs)
    codec = Codec(toolchain(project, offline=offline) / "lib", plan.compress)
    store = project.cache.path(Bucket.LAYERS) if cached else work / "layers"
    with ThreadPoolExecutor(project.jobs) as pool:
        maker = LayerMaker(
            project=project, plan=plan, codec=codec, compressors=pool, work=work, store=store, offline=offline
        )
        layers = {} if redo else _custom_base(maker)
        sources = list(_locked_sources(project, plan))
        # Compiling unpacks the whole environment, and may need the room that a half-written image would take.
        layers |= maker.make(sources) if plan.lock.sources else maker.make(sources, hand_over)
        if not redo:
            layers |= SourceLayers(maker, layers).make()
        # The lock's order decides which of two packages owns a file.
        order = [
            BASE_LAYER,
            *(p.name for p in plan.lock.conda),
            *(f"pip:{p.name}" for p in plan.lock.record.pip),
            OWN_LAYER,
        ]
        layers = {name: layers[name] for name in order if name in layers}
        left_out = redo.left_out if redo else settle_clashes(project.reporter, plan, layers)
        tree = Tree(without(layers, left_out), codec)
        for caution in page_size_cautions(tree, plan.lock.platform):
            project.reporter.warn(caution)
        manifest = redo or _manifest(plan, tree).model_copy(update={"left_out": left_out} if left_out else {})
        write_files(_records(plan, tree, manifest), work / "records")
        tree.add(RECORDS_LAYER, write_layer(work / "records", work / "records.layer", codec, pool))
    return Assembly(tree, manifest, plan.lock.platform)


def _custom_base(maker: LayerMaker) -> dict[str, Layer]:
    """Make the layer of --base, and refuse a base that is unfit before any package is downloaded."""
    if not (base := maker.plan.base):
        return {}

    def install(staging: Staging, _: list[Path]) -> None:
        unpack_base(maker.project.for_platform(maker.plan.lock.platform), base, staging.root, offline=maker.offline)

    layers = maker.make([LayerSource(name=BASE_LAYER, inputs=base.identity, install=install, needs_python=False)])
    check_base(maker.project.reporter, Tree(layers, maker.codec), base.label, maker.plan.lock)
    return layers


def _locked_sources(project: Project, plan: BuildPlan) -> Iterator[LayerSource]:
    if plan.builtin_base:
        yield _builtin_base(project, plan)
    yield from (_conda_source(project, plan, package) for package in plan.lock.conda)
    for wheel in (package for package in plan.lock.record.pip if not package.from_source):
        yield LayerSource(
            name=f"pip:{wheel.name}",
            inputs=[wheel.filename, wheel.sha256],
            artifacts=[pip_artifact(project, plan.lock, wheel)],
            install=lambda staging, files: install_wheel(project, plan.lock, staging, files[0]),
        )
    digests = {path: sha256([content]) for path, content in plan.own_files.items()}
    yield LayerSource(
        name=OWN_LAYER, inputs=digests, install=lambda staging, _: write_files(plan.own_files, staging.root)
    )


def _builtin_base(project: Project, plan: BuildPlan) -> LayerSource:
    packages = base_packages(plan.shipped, compiler=plan.compiler)
    links = compiler_links(plan.shipped, plan.lock.platform) if plan.compiler else {}
    unused = unused_patterns(plan.shipped)

    def install(staging: Staging, archives: list[Path]) -> None:
        install_conda(packages, archives, staging.root / "usr", BASE_PREFIX, staging.work / "unpacked")
        arrange_system(staging.root, plan.lock.platform, links, compiler=plan.compiler)
        remove_unused(staging.root, unused)

    inputs = [plan.compiler, *([package.url, package.sha256] for package in packages), *links.items(), *unused]
    artifacts = [conda_artifact(project, package) for package in packages]
    return LayerSource(name=BASE_LAYER, inputs=inputs, artifacts=artifacts, install=install, needs_python=False)


def _conda_source(project: Project, plan: BuildPlan, package: CondaPackage) -> LayerSource:
    needs_python = "python" in (package.name, *package.depends) or "/noarch/" in package.url
    python = plan.lock.python_package if needs_python and package.name != "python" else None

    def install(staging: Staging, archives: list[Path]) -> None:
        install_conda([package], archives, staging.environment, PREFIX, staging.work / "unpacked", beside=python)

    inputs, artifacts = [package.url, package.sha256], [conda_artifact(project, package)]
    return LayerSource(
        name=package.name, inputs=inputs, artifacts=artifacts, install=install, needs_python=needs_python
    )


def _manifest(plan: BuildPlan, tree: Tree) -> Manifest:
    lock = plan.lock
    return Manifest(
        name=plan.name,
        id=plan.inputs.id,
        kind=plan.output.kind,
        **lock.record.model_dump(include={"flavor", "variant", "source", "python"}),
        torch=contents.installed_torch(tree, lock),
        compress=plan.compress if plan.output.keeps_compression else None,
        compiler=plan.has_compiler,
        base=plan.base.label if plan.base else None,
        torchkiln=plan.version,
        spec=lock.record.inputs,
        build_variables=plan.build_variables,
        gpu_code=contents.gpu_code(tree),
        compiled_here=tuple(name for name, build in plan.builds.items() if build.cuda != "no"),
        gpu_arch=plan.gpu_arch,
        project=plan.project,
        bench=BENCH_WITH_SELFTEST,
        platform=lock.platform.name,
        programs=tuple(tree.names_in(f"{ENVIRONMENT}/bin")),
        sizes=contents.package_sizes(tree),
        modules=contents.top_modules(tree, lock),
        imports=contents.requested_modules(tree, lock),
        packages=dict(sorted(lock.versions.items())),
    )


def _records(plan: BuildPlan, tree: Tree, manifest: Manifest) -> dict[str, bytes]:
    """Return the files that describe the whole image, and so cannot be part of any cached layer."""
    base = base_packages(plan.shipped, compiler=plan.compiler) if plan.builtin_base else ()
    texts = {
        f"{RECORDS}/{MANIFEST_FILE}": manifest.to_json(),
        f"{RECORDS}/{SBOM_FILE}": render_sbom(manifest, plan.lock, base),
        f"{RECORDS}/{INPUTS_FILE}": plan.inputs.to_json(),
    }
    texts |= plan.output.own_records(manifest)
    if plan.output.has_base:
        labels = json.loads(tree.read(".singularity.d/labels.json") or "{}") | manifest.labels
        texts[".singularity.d/labels.json"] = json.dumps(labels, indent=2) + "\n"
        texts[".singularity.d/Singularity"] = _DEFINITION
    records = plan.lock_files | {path: text.encode() for path, text in texts.items()}
    records |= activation_files(plan.lock.record.variables, ENVIRONMENT)
    if plan.builtin_base:
        records[linker_cache.CACHE_FILE] = linker_cache.linker_cache(tree.names_in, plan.lock.platform)
    elif plan.base:
        records[linker_cache.CACHE_FILE] = linker_cache.linker_cache_on_base(tree, plan.lock.platform)
    return records
