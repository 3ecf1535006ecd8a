"""Giving each source package of a lock all that it is built with."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from torchkiln.conda.channels import Channels
from torchkiln.lock.artifacts import source_identity, source_tree
from torchkiln.lock.builds.compilers import solve_compilers
from torchkiln.lock.builds.requirements import packages_used, solve_requirements
from torchkiln.lock.builds.survey import survey
from torchkiln.lock.model import NVCC, Lock, PipPackage, SourceBuild
from torchkiln.project.model import Project
from torchkiln.spec.model import Address
from torchkiln.spec.rewrite import COMMUNITY
from torchkiln.spec.rules import matches
from torchkiln.system.cache import Bucket
from torchkiln.system.errors import InputError, Unavailable
from torchkiln.system.files import fingerprint, remove_tree, write_atomic
from torchkiln.system.records import Record, read_record
from torchkiln.system.text import Origin


def solve_builds(
    project: Project, lock: Lock, previous: Lock | None, work: Path, indexes: Sequence[Address] = ()
) -> dict[str, SourceBuild]:
    """Return an entry for each source package. The previous lock's is kept if it fits, so that nothing recompiles."""
    channels = Channels(project, [Address("channel", COMMUNITY, Origin(""))])
    kept = previous.record.builds if previous and _built_for(previous) == _built_for(lock) else {}
    builds = {}
    for package in lock.sources:
        with project.reporter.stage(f"Choosing the tools that build {package.name}"):
            builds[package.name] = _solve(project, lock, package, channels, kept.get(package.name), work, indexes)
    return builds


def builds_of(project: Project, lock: Lock, *, offline: bool) -> dict[str, SourceBuild]:
    """Return the lock's entries. An older lock has none, so they are solved once and kept in the cache."""
    if all(package.name in lock.record.builds for package in lock.sources):
        return lock.record.builds
    file = project.cache.path(Bucket.PROVIDES) / f"{fingerprint(['builds', lock.texts])}.json"
    project.reporter.note(f"{lock.label} does not lock the tools that build its sources; `lock --upgrade` does")
    if not file.exists():
        if offline:
            raise Unavailable("--offline, but the cache lacks the tools that build the sources", "build once online")
        with project.cache.scratch() as work:
            write_atomic(file, _Builds(builds=solve_builds(project, lock, None, work)).to_json())
    return read_record(_Builds, file, str(file), "delete it").builds


class _Builds(Record):
    builds: dict[str, SourceBuild]


def _built_for(lock: Lock) -> tuple[object, ...]:
    return lock.variant, lock.python_series, lock.torch_release, lock.record.glibc


def _solve(
    project: Project,
    lock: Lock,
    package: PipPackage,
    channels: Channels,
    old: SourceBuild | None,
    work: Path,
    indexes: Sequence[Address],
) -> SourceBuild:
    folder = Path(mkdtemp(dir=work))
    found = survey(source_tree(project, lock, package, folder / "tree", offline=False), package.name)
    remove_tree(folder)
    cuda = "required" if matches("pip.gpu_sources", package.name) else found.cuda
    if lock.variant.vendor == "cpu":
        if cuda == "required":
            message = f"{package.name} needs a GPU build of torch, since it compiles CUDA code whatever the torch is"
            raise InputError(message, "choose a CUDA or ROCm flavor, or take it out of the spec")
        cuda = "no"
    source, uses = source_identity(project, package), packages_used(lock, package, found)
    if old and (old.source, old.uses, old.cuda) == (source, uses, cuda):
        return old
    found = replace(found, cuda=cuda)
    build = SourceBuild(
        source=source,
        cuda=cuda,
        cuda_files=found.cuda_files,
        uses=uses,
        requires=solve_requirements(project, lock, package, found, work, indexes),
        compilers=solve_compilers(channels, lock, found, package.name),
    )
    compilers = {package.name: package.version for package in build.compilers}
    named = [f"{title} {compilers[name]}" for name, title in ((NVCC, "nvcc"), ("gxx", "GCC")) if name in compilers]
    if named:
        project.reporter.note(f"{package.name} is to be compiled with {' and '.join(named)}")
    if cuda != "no" and not build.has_nvcc:
        compiler = f"nvcc for CUDA {lock.variant.cuda}" if lock.variant.cuda else "hipcc"
        project.reporter.warn(f"conda-forge has no {compiler}, so {package.name} needs the site's, which is not locked")
    return build
