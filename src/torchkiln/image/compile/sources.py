"""The layers of the packages that come as source. Each is compiled once, and its wheel is kept in the cache."""

import os
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.catalog.flavors import CONDA_NAMES
from torchkiln.catalog.gpu_architectures import PTX, runs_on
from torchkiln.conda.lockfile import dependency_closure
from torchkiln.image.assembly import BASE_LAYER, OWN_LAYER
from torchkiln.image.compile import host
from torchkiln.image.compile.wheel_builder import WheelBuilder
from torchkiln.image.formats.squashfs.layer import Layer
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.image.manifest import ENVIRONMENT, PREFIX
from torchkiln.image.packages.layers import LayerMaker, LayerSource
from torchkiln.image.packages.relocation import relocate, unpack
from torchkiln.image.packages.staging import Staging
from torchkiln.image.packages.wheels import install_wheel
from torchkiln.image.plan import COMPILE_FORMAT
from torchkiln.lock.artifacts import source_identity
from torchkiln.lock.model import NVCC, PipPackage
from torchkiln.system.cache import Bucket
from torchkiln.system.errors import InputError
from torchkiln.system.files import fingerprint, remove_tree, sha256_file, write_atomic
from torchkiln.system.records import Record, read_record

_RECORD = "wheel.json"
# From this many compilations of a file for a GPU on, a build takes several minutes on a login node.
_LONG_BUILD = 8
# A later release of these runs what was linked to an earlier one.
_STABLE = ("libgcc", "libstdcxx", "libgomp", "_openmp_mutex")


class BuiltWheel(Record):
    filename: str
    sha256: str
    linked: dict[str, str]
    """It was linked to the conda packages with these names and hashes, and is compiled again if one changes."""
    is_for_this_cpu: bool


@dataclass
class SourceLayers:
    maker: LayerMaker
    locked: Mapping[str, Layer]

    def __post_init__(self) -> None:
        self.project, self.plan, work = self.maker.project, self.maker.plan, self.maker.work / "sources"
        self._staging = Staging(work, work / f"root{PREFIX}/bin/python")
        self._built: dict[str, Layer] = {}
        self._unpacked: set[str] = set()
        self._keys: dict[str, str] = {}

    def make(self) -> dict[str, Layer]:
        names = {package.name for package in self.plan.lock.sources}
        for package in sorted(self.plan.lock.sources, key=lambda p: len(names & set(self.plan.builds[p.name].uses))):
            self._keys[package.name] = self._key(package)
            folder = self.project.cache.path(Bucket.WHEELS) / self._keys[package.name]
            with self.project.cache.lock_path(folder):
                wheel = self._cached(folder, package) or self._compile(folder, package)
            self._built |= self.maker.make([self._layer_source(package, folder / wheel.filename, wheel.sha256)])
            self._check(package.name, wheel)
        remove_tree(self._staging.work)
        return self._built

    def _key(self, package: PipPackage) -> str:
        """Return a hash of what the wheel is made from. No other package of the lock is part of it."""
        plan, lock, build = self.plan, self.plan.lock, self.plan.builds[package.name]
        hashes = {p.name: p.sha256 for p in lock.conda} | {p.name: p.sha256 for p in lock.record.pip} | self._keys
        used = [hashes.get(name) or hashes.get(CONDA_NAMES.get(name, name)) for name in build.uses]
        tools = [each.sha256 for each in (*build.requires, *build.compilers)]
        site = plan.site_compiler.identity if plan.site_compiler and not build.has_nvcc else ""
        gpu = [plan.gpu_arch, site] if build.cuda != "no" else []
        source = source_identity(self.project, package)
        variables = plan.build_variables | plan.build_secrets
        return fingerprint(
            [COMPILE_FORMAT, source, lock.platform.name, lock.python_series, used, tools, gpu, variables]
        )

    def _cached(self, folder: Path, package: PipPackage) -> BuiltWheel | None:
        with suppress(InputError, OSError):
            wheel = read_record(BuiltWheel, folder / _RECORD, "", "")
            conda = {each.name: each.sha256 for each in self.plan.lock.conda}
            if wheel.linked.items() <= conda.items() and sha256_file(folder / wheel.filename) == wheel.sha256:
                self.project.reporter.note(f"{package.name} is built already")
                return wheel
        return None

    def _compile(self, folder: Path, package: PipPackage) -> BuiltWheel:
        plan, build = self.plan, self.plan.builds[package.name]
        if build.cuda_files * len(plan.gpu_arch) >= _LONG_BUILD and "SLURM_JOB_ID" not in os.environ:
            self.project.reporter.note(
                f"{package.name} has {build.cuda_files} CUDA files, so it can take long. Fewer GPUs in --gpu-arch "
                f"shorten that. To build in a job instead:\n  {plan.as_a_job}"
            )
        if plan.is_cross:
            self._staging = replace(self._staging, python=self.maker.python())
            self._staging.work.mkdir(exist_ok=True)
        else:
            self._unpack(package)
        builder = WheelBuilder(self.project, plan, self._staging, package, self.maker.offline)
        path = builder.run()
        if plan.is_cross and not path.name.endswith("-any.whl"):
            raise host.cannot_cross_compile(plan.lock, [package.name])
        wheel = BuiltWheel(
            filename=path.name,
            sha256=sha256_file(path),
            linked=self._linked(path),
            is_for_this_cpu="-march=native" in builder.log.read_text(encoding="utf-8"),
        )
        write_atomic(folder / path.name, path.read_bytes())
        write_atomic(folder / _RECORD, wheel.to_json())
        return wheel

    def _unpack(self, package: PipPackage) -> None:
        """Unpack as much of the environment as this build can see."""
        lock, build, layers = self.plan.lock, self.plan.builds[package.name], {**self.locked, **self._built}
        conda = lock.conda if build.compilers or build.uses else dependency_closure(["python"], lock.conda)
        names = {each.name for each in conda} | {f"pip:{name}" for name in build.uses}
        if set(build.uses) - {"numpy"}:
            names = layers.keys() - {BASE_LAYER, OWN_LAYER}
        if names & layers.keys() <= self._unpacked:
            return
        with self.project.reporter.stage(f"Unpacking the environment for {package.name}"):
            self._unpacked |= names & layers.keys()
            chosen = {name: layer for name, layer in layers.items() if name in self._unpacked}
            files = list(Tree(chosen, self.maker.codec).files())
            # Python's build settings keep /opt/env, since they become an extension's search path for libraries.
            settings = {file.path: file for file in files if "/_sysconfigdata" in file.path}
            moved = (settings.get(file.path, file) for file in relocate(files, self._staging.environment))
            remove_tree(self._staging.root)
            unpack(moved, self._staging.root, self.project.jobs)

    def _linked(self, wheel: Path) -> dict[str, str]:
        """Return the conda packages whose libraries the wheel's libraries load."""
        with zipfile.ZipFile(wheel) as archive:
            binaries = [archive.read(name) for name in archive.namelist() if ".so" in name]
        named = {
            f"{ENVIRONMENT}/lib/{name.decode()}"
            for each in binaries
            for name in re.findall(rb"\0(lib[\w+-]+\.so[.\d]*)(?=\0)", each)
        }
        return {
            each.name: each.sha256
            for each in self.plan.lock.conda
            if not each.name.startswith(_STABLE)
            and any(entry.path in named for entry in self.locked[each.name].entries)
        }

    def _layer_source(self, package: PipPackage, wheel: Path, sha256: str) -> LayerSource:
        return LayerSource(
            name=f"pip:{package.name}",
            inputs=[wheel.name, sha256],
            install=lambda staging, _: install_wheel(self.project, self.plan.lock, staging, wheel),
        )

    def _check(self, name: str, wheel: BuiltWheel) -> None:
        """Refuse a package with CUDA sources that came out with no kernels, and warn of where it will not run."""
        plan, layer, warn = self.plan, self._built[f"pip:{name}"], self.project.reporter.warn
        if wheel.is_for_this_cpu:
            warn(f"{name} was compiled with -march=native, so it may crash on another kind of CPU")
        if plan.builds[name].cuda == "no" or name in self.project.settings.without_kernels:
            return
        suffixes = {Path(entry.path).suffix for entry in layer.entries}
        has_compiler = plan.builds[name].has_nvcc or plan.site_compiler
        if code := layer.gpu_code:
            if lacking := [each for each in plan.gpu_arch if not runs_on(code, each.removesuffix(PTX))]:
                warn(f"{name} has no code for {', '.join(lacking)}, since it builds only for {' '.join(code)}")
        elif ".cu" in suffixes and ".so" not in suffixes:  # as deepspeed does, it ships its sources
            if NVCC not in plan.lock.versions:
                warn(f"{name} compiles its kernels at first use, which needs a GPU compiler; nvcc = true adds NVIDIA's")
        elif plan.lock.variant.cuda or not has_compiler:  # hipcc's compressed code cannot be recognized
            remedy = "set its switch for them in [build_env]" if has_compiler else "load the site's GPU compiler first"
            hint = f'{remedy}, or accept that with without_kernels = "{name}" in torchkiln.toml'
            raise InputError(f"{name} has CUDA sources, but was built with no GPU kernels", hint)
