"""Making layers: each package is downloaded, installed, compiled and compressed once, and then cached."""

import os
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from torchkiln.catalog.platforms import host_platform
from torchkiln.conda.first_use import python_lock
from torchkiln.conda.install import conda_artifact, install_conda
from torchkiln.conda.lockfile import CondaPackage, dependency_closure, read_conda_lock
from torchkiln.image import space
from torchkiln.image.formats.fatbin import gpu_code_under
from torchkiln.image.formats.squashfs.codec import Codec
from torchkiln.image.formats.squashfs.layer import Layer, read_layer, write_layer
from torchkiln.image.manifest import PREFIX, SHARE
from torchkiln.image.packages import bytecode
from torchkiln.image.packages.staging import Staging
from torchkiln.image.plan import LAYER_FORMAT, BuildPlan
from torchkiln.net.downloads import CONNECTIONS, Artifact, Downloader, downloading
from torchkiln.project.model import Project
from torchkiln.system import process
from torchkiln.system.files import drop_from_memory, fingerprint, remove_tree, replacing, stays_inside
from torchkiln.system.kept_folders import keep_folder
from torchkiln.system.reporter import Bar
from torchkiln.system.tasks import InOrder, in_parallel, stop_if_asked

_COMPILING = {"PATH": os.defpath, "PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1", "LC_ALL": "C.UTF-8"}


@dataclass(frozen=True, kw_only=True)
class LayerSource:
    """What one layer is made from."""

    name: str
    inputs: object
    """This is the source's own part of the layer's key, such as a package's address and sha256."""
    install: Callable[[Staging, list[Path]], None]
    """This function fills the staging folder from the artifacts' files."""
    artifacts: Sequence[Artifact] = ()
    needs_python: bool = True


@dataclass(kw_only=True)
class LayerMaker:
    project: Project
    plan: BuildPlan
    codec: Codec
    compressors: Executor
    work: Path
    store: Path
    offline: bool
    _has_python: bool = False
    _python_guard: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self._cores = threading.Semaphore(self.project.jobs)

    @cached_property
    def _python_packages(self) -> tuple[CondaPackage, ...]:
        """Return the packages of a Python of the lock's version that runs on this host, in a cross build too."""
        lock = self.plan.lock
        if self.plan.is_cross:
            return read_conda_lock(python_lock(self.project, lock.record.python, host_platform(), offline=self.offline))
        return dependency_closure(["python"], lock.conda)

    @cached_property
    def _python(self) -> Path:
        key = fingerprint([package.sha256 for package in self._python_packages])
        return self.store.resolve() / f"{key}.python/bin/python"

    def python(self) -> Path:
        """Return a Python of the lock's version that runs on this host."""
        artifacts = [conda_artifact(self.project, package) for package in self._python_packages]
        with downloading(
            self.project.http, self.project.cache, artifacts, "Downloading", offline=self.offline
        ) as downloader:
            self._install_python(downloader)
        return self._python

    def make(
        self, sources: Sequence[LayerSource], hand_over: Callable[[Layer], None] = lambda layer: None
    ) -> dict[str, Layer]:
        """Build or reuse each source's layer. Return them by name, in the order of the sources.

        `hand_over` gets each layer as soon as it and all that come from larger archives are there.
        """
        cached = [partial(read_layer, self.file_of(source), self.codec) for source in sources]
        found = in_parallel(cached, self.project.jobs)
        layers = {source.name: layer for source, layer in zip(sources, found, strict=True) if layer}
        if layers and len(sources) > 1:
            self.project.reporter.note(f"{len(layers)} of {len(sources)} packages are packed already")
        layers |= self._make_missing(sources, layers, hand_over)
        return {source.name: layers[source.name] for source in sources}

    def file_of(self, source: LayerSource) -> Path:
        """Return where a layer is cached. The name is a hash of all that the layer's bytes depend on."""
        lock = self.plan.lock
        python = lock.python_package.sha256 if source.needs_python else None
        key = [LAYER_FORMAT, lock.platform.name, self.plan.compress, self.plan.compressor, python, source.inputs]
        return self.store / f"{fingerprint(key)}.layer"

    def _make_missing(
        self, sources: Sequence[LayerSource], cached: Mapping[str, Layer], hand_over: Callable[[Layer], None]
    ) -> dict[str, Layer]:
        project, missing = self.project, [source for source in sources if source.name not in cached]
        wanted = [artifact for source in missing for artifact in source.artifacts]
        if any(source.needs_python for source in missing):
            wanted += [conda_artifact(project, package) for package in self._python_packages]
        with downloading(project.http, project.cache, wanted, "Downloading", offline=self.offline) as downloader:
            sizes = {source.name: sum(map(downloader.size, source.artifacts)) for source in missing}
            packed = sum(layer.data_size for layer in cached.values())
            space.require_space(project, self.plan, downloader.missing_bytes, list(sizes.values()), packed)
            all_sizes = sizes | {name: layer.archive_size for name, layer in cached.items()}
            in_order = InOrder(sorted((each.name for each in sources), key=lambda name: -all_sizes[name]), hand_over)
            for name, layer in cached.items():
                in_order.put(name, layer)
            # Most others wait for Python, and the largest take longest. Further threads download meanwhile.
            missing.sort(key=lambda source: (source.name != "python", -sizes[source.name]))
            with project.reporter.stage("Installing", sum(sizes.values())) as bar:
                calls = [partial(self._make_one, source, downloader, in_order, bar) for source in missing]
                made = in_parallel(calls, project.jobs + CONNECTIONS)
        return {source.name: layer for source, layer in zip(missing, made, strict=True)}

    def _make_one(self, source: LayerSource, downloader: Downloader, in_order: InOrder[Layer], bar: Bar) -> Layer:
        archives = downloader.get_all(source.artifacts)
        staging = Staging(self.work / secrets.token_hex(6), self._python if source.needs_python else Path())
        if source.needs_python:
            self._install_python(downloader)
        with self._cores:
            stop_if_asked()
            staging.work.mkdir()
            source.install(staging, archives)
            if source.needs_python:
                _compile_bytecode(staging, self.plan.lock.python_series)
            gpu_code = gpu_code_under(staging.environment)
            size = sum(archive.stat().st_size for archive in archives)
            layer = write_layer(staging.root, staging.work / "layer", self.codec, self.compressors, gpu_code, size)
        # The rest waits for the disk, and needs no core.
        with replacing(self.file_of(source)) as draft:
            layer.file.rename(draft)
        in_order.put(source.name, layer := replace(layer, file=self.file_of(source)))
        remove_tree(staging.work)
        for archive in archives:
            drop_from_memory(archive)
        bar.advance(size)
        return layer

    def _install_python(self, downloader: Downloader) -> None:
        """Install Python by itself, for installing wheels and compiling. It is kept, as that is slow."""

        def install(folder: Path) -> None:
            packages = self._python_packages
            archives = downloader.get_all([conda_artifact(self.project, package) for package in packages])
            install_conda(packages, archives, folder, PREFIX, folder.with_name("unpacked"))

        with self._python_guard:
            if not self._has_python:
                keep_folder(self.project.cache, self._python.parents[1], install)
                self._has_python = True


def _compile_bytecode(staging: Staging, series: str) -> None:
    """Compile the layer's modules. A read-only image cannot cache bytecode, and imports take twice as long without."""
    for part in (f"lib/python{series}", SHARE, "project"):
        folder = staging.environment / part
        if series != "3.6" and stays_inside(folder, staging.root) and next(folder.rglob("*.py"), None):
            argv: process.Argv = [staging.python, "-Ss", bytecode.__file__, staging.root, PREFIX / part]
            done = process.capture(argv, env=_COMPILING, cwd=staging.work)
            done.require("compiling bytecode", "if the disk is full, TORCHKILN_CACHE moves the working space")
