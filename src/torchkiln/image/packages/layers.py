"""Each package as a layer of its own: downloaded, installed, compiled and compressed once, and then cached."""

import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from torchkiln import process
from torchkiln.conda.install import conda_artifact, install_conda
from torchkiln.conda.lockfile import CondaPackage, dependency_closure
from torchkiln.files import fingerprint, remove_tree, replacing, sha256_file
from torchkiln.image import assemble, space
from torchkiln.image.base import builtin
from torchkiln.image.formats.squashfs.codec import Codec
from torchkiln.image.formats.squashfs.layer import Layer, read_layer, write_layer
from torchkiln.image.manifest import PREFIX, SHARE
from torchkiln.image.packages import bytecode, contents
from torchkiln.image.packages.shipped import assembler_digest, runtime_files_digest
from torchkiln.image.packages.staging import Staging
from torchkiln.image.packages.wheels import install_wheels, pip_artifact, relocate_scripts
from torchkiln.image.plan import BuildPlan
from torchkiln.net.downloads import CONNECTIONS, Artifact, Downloader, downloading
from torchkiln.project import Project
from torchkiln.reporter import Bar


@dataclass(frozen=True)
class _Recipe:
    name: str
    inputs: object
    """With the code that assembles it, all that the layer's bytes depend on."""
    artifacts: Sequence[Artifact]
    fill: Callable[[Staging, list[Path]], None]
    """Takes the artifacts' files."""
    needs_python: bool


@dataclass(frozen=True)
class _Shared:
    """Between the layers that are being made at one time."""

    downloader: Downloader
    cores: threading.Semaphore
    compressors: ThreadPoolExecutor
    bar: Bar


@dataclass
class LayerMaker:
    project: Project
    plan: BuildPlan
    codec: Codec
    work: Path
    store: Path
    offline: bool
    _python: Path | None = None
    _python_guard: threading.Lock = field(default_factory=threading.Lock)

    def make(self, built_wheels: dict[str, Path]) -> dict[str, Layer]:
        """By the package's name, in the order in which they are laid over each other."""
        recipes = list(self._recipes(built_wheels))
        cached = [partial(read_layer, self._file(recipe), self.codec) for recipe in recipes]
        found = process.in_parallel(cached, self.project.jobs)
        layers = {recipe.name: layer for recipe, layer in zip(recipes, found, strict=True) if layer}
        missing = [recipe for recipe in recipes if recipe.name not in layers]
        if layers:
            self.project.reporter.note(f"{len(layers)} of {len(recipes)} packages are packed already")
        layers |= self._make_missing(missing, sum(layer.data_size for layer in layers.values()))
        return {recipe.name: layers[recipe.name] for recipe in recipes}

    def _make_missing(self, recipes: list[_Recipe], packed: int) -> dict[str, Layer]:
        project = self.project
        wanted = [artifact for recipe in recipes for artifact in recipe.artifacts]
        if any(recipe.needs_python for recipe in recipes):
            wanted += [conda_artifact(project, package) for package in self._python_packages]
        with downloading(project.http, project.cache, wanted, "Downloading", offline=self.offline) as downloader:
            sizes = {recipe.name: sum(map(downloader.size, recipe.artifacts)) for recipe in recipes}
            space.require_for_sif(project, self.plan.path, downloader.missing_bytes, list(sizes.values()), packed)
            # Most others wait for Python, and the largest take longest. Further threads download meanwhile.
            recipes = sorted(recipes, key=lambda recipe: (recipe.name != "python", -sizes[recipe.name]))
            stage = project.reporter.stage("Installing", sum(sizes.values()))
            with stage as bar, ThreadPoolExecutor(project.jobs) as pool:
                shared = _Shared(downloader, threading.Semaphore(project.jobs), pool, bar)
                calls = [partial(self._make, recipe, sizes[recipe.name], shared) for recipe in recipes]
                made = process.in_parallel(calls, project.jobs + CONNECTIONS)
        return {recipe.name: layer for recipe, layer in zip(recipes, made, strict=True)}

    def _make(self, recipe: _Recipe, size: int, shared: _Shared) -> Layer:
        archives = shared.downloader.get_all(recipe.artifacts)
        python = self._interpreter(shared.downloader) if recipe.needs_python else None
        staging = Staging.for_image(self.work / secrets.token_hex(6), self.plan.python_series, python)
        with shared.cores:
            process.stop_if_asked()
            staging.folder.mkdir(parents=True)
            recipe.fill(staging, archives)
            if python:
                _compile_bytecode(staging)
            notes = contents.notes_on(staging)
            layer = write_layer(staging.root, staging.work / "layer", self.codec, shared.compressors, notes)
        # These two wait for the disk, and need no core.
        with replacing(self._file(recipe)) as draft:
            layer.file.rename(draft)
        remove_tree(staging.work)
        shared.bar.advance(size)
        return replace(layer, file=self._file(recipe))

    def _file(self, recipe: _Recipe) -> Path:
        python = self._python_package.sha256 if recipe.needs_python else None
        return self.store / f"{fingerprint([recipe.inputs, python, self.codec.name, assembler_digest()])}.layer"

    def _recipes(self, built_wheels: dict[str, Path]) -> Iterator[_Recipe]:
        project, lock = self.project, self.plan.lock
        if not self.plan.base:
            packages = builtin.base_packages(compiler=self.plan.compiler)
            artifacts = [conda_artifact(project, package) for package in packages]
            yield _Recipe("(base)", ["base", self.plan.compiler], artifacts, partial(self._fill_base, packages), False)
        for package in lock.conda:
            needs_python = "python" in (package.name, *package.depends) or "/noarch/" in package.url
            inputs, fill = [package.url, package.sha256], partial(self._fill_conda, package)
            yield _Recipe(package.name, inputs, [conda_artifact(project, package)], fill, needs_python)
        for wheel in lock.record.pip:
            built = [built_wheels[wheel.name]] if wheel.from_source else []
            artifacts = [] if built else [pip_artifact(project, lock, wheel)]
            inputs = [built[0].name, sha256_file(built[0])] if built else [wheel.filename, wheel.sha256]
            yield _Recipe(f"pip:{wheel.name}", inputs, artifacts, partial(self._fill_wheel, built), True)
        yield _Recipe(
            "(torchkiln)", runtime_files_digest(), (), lambda staging, _: assemble.install_runtime_files(staging), True
        )

    def _fill_base(self, packages: Sequence[CondaPackage], staging: Staging, archives: list[Path]) -> None:
        pairs = list(zip(packages, archives, strict=True))
        install_conda(pairs, staging.root / "usr", builtin.BASE_PREFIX, staging.work / "unpacked", Bar())
        builtin.arrange_system(staging.root, compiler=self.plan.compiler)

    def _fill_conda(self, package: CondaPackage, staging: Staging, archives: list[Path]) -> None:
        python = self._python_package if staging.interpreter and package.name != "python" else None
        install_conda([(package, archives[0])], staging.folder, PREFIX, staging.work / "unpacked", Bar(), beside=python)

    def _fill_wheel(self, built: list[Path], staging: Staging, archives: list[Path]) -> None:
        install_wheels(self.project, staging, self.plan.lock, built + archives)
        relocate_scripts(staging)

    @property
    def _python_package(self) -> CondaPackage:
        return next(package for package in self.plan.lock.conda if package.name == "python")

    @property
    def _python_packages(self) -> tuple[CondaPackage, ...]:
        return dependency_closure(["python"], self.plan.lock.conda)

    def _interpreter(self, downloader: Downloader) -> Path:
        """The locked Python by itself, for installing wheels and compiling."""
        with self._python_guard:
            if not self._python:
                archives = downloader.get_all([conda_artifact(self.project, each) for each in self._python_packages])
                pairs = list(zip(self._python_packages, archives, strict=True))
                install_conda(pairs, self.work / "python", PREFIX, self.work / "python-unpacked", Bar())
                self._python = self.work / "python/bin/python"
            return self._python


def _compile_bytecode(staging: Staging) -> None:
    """A read-only image cannot cache bytecode, and without it `import torch` takes twice as long."""
    for part in (staging.site_packages.parent.relative_to(staging.folder), SHARE):
        if staging.series != "3.6" and next((staging.folder / part).rglob("*.py"), None):
            argv: process.Argv = [staging.python, "-Ss", bytecode.__file__, staging.folder / part, PREFIX / part]
            done = process.capture(argv, env=assemble.COMPILING, cwd=staging.work)
            done.require("compiling bytecode", "if the disk is full, TORCHKILN_CACHE moves the working space")
