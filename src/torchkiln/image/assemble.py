"""Installing a whole lock into one folder: download, install, install_runtime_files, compile."""

import os
from dataclasses import dataclass
from pathlib import Path

from torchkiln import process
from torchkiln.assets import BENCH, CONTAINERS
from torchkiln.conda.install import conda_artifact, install_conda
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.files import overwrite, remove_tree, write_atomic
from torchkiln.image import space
from torchkiln.image.base.builtin import BASE_PREFIX, base_packages
from torchkiln.image.manifest import MANIFEST_FILE, SHARE, Manifest
from torchkiln.image.packages.shipped import copy_shipped
from torchkiln.image.packages.source_builds import build_wheel
from torchkiln.image.packages.staging import Staging
from torchkiln.image.packages.wheels import install_wheels, pip_artifact, relocate_scripts
from torchkiln.image.plan import BuildPlan
from torchkiln.image.sbom import SBOM_FILE, render_sbom
from torchkiln.lock.model import PipPackage
from torchkiln.net.downloads import downloading
from torchkiln.project import Project

# A wheel of this size is installed by itself, so that the bar moves.
_LARGE = 50 << 20
COMPILING = {"PATH": os.defpath, "PYTHONHASHSEED": "0", "PYTHONDONTWRITEBYTECODE": "1", "LC_ALL": "C.UTF-8"}


@dataclass(frozen=True)
class _Downloads:
    base: list[tuple[CondaPackage, Path]]
    conda: list[tuple[CondaPackage, Path]]
    pip: dict[PipPackage, Path]

    @property
    def size(self) -> int:
        paths = [path for _, path in self.base + self.conda] + list(self.pip.values())
        return sum(path.stat().st_size for path in paths)


def _download(project: Project, plan: BuildPlan, *, offline: bool) -> _Downloads:
    lock, base = plan.lock, _base_of(plan)
    files = [package for package in lock.record.pip if package.filename]
    artifacts = [pip_artifact(project, lock, package) for package in files]
    artifacts += [conda_artifact(project, package) for package in (*lock.conda, *base)]
    with downloading(project.http, project.cache, artifacts, "Downloading", offline=offline) as downloader:
        target = plan.path if plan.kind == "env" else project.settings.cache
        space.require_for_folder(project, target, downloader.missing_bytes, sum(map(downloader.size, artifacts)))
        paths = iter(downloader.get_all(artifacts))
    return _Downloads(
        pip={package: next(paths) for package in files},
        conda=[(package, next(paths)) for package in lock.conda],
        base=[(package, next(paths)) for package in base],
    )


def _base_of(plan: BuildPlan) -> tuple[CondaPackage, ...]:
    return () if plan.base or plan.kind == "env" else base_packages(compiler=plan.compiler)


def install(project: Project, plan: BuildPlan, staging: Staging, *, offline: bool) -> dict[str, Path]:
    """Returns the wheels that had to be built from source."""
    lock, downloads = plan.lock, _download(project, plan, offline=offline)
    wheels = [path for package, path in downloads.pip.items() if not package.from_source]
    large = [path for path in wheels if path.stat().st_size > _LARGE]
    unpacked = staging.work / "unpacked"
    with project.reporter.stage("Installing", downloads.size) as bar:
        if downloads.base:
            install_conda(downloads.base, staging.root / "usr", BASE_PREFIX, unpacked, bar)
        install_conda(downloads.conda, staging.folder, staging.prefix, unpacked, bar)
        remove_tree(unpacked)
        for batch in ([path for path in wheels if path not in large], *([path] for path in large)):
            install_wheels(project, staging, lock, batch)
            bar.advance(sum(path.stat().st_size for path in batch))
    built = {}
    for package in (package for package in lock.record.pip if package.from_source):
        with project.reporter.stage(f"Building {package.name} from source"):
            wheel = build_wheel(project, staging, lock, package, downloads.pip.get(package), offline=offline)
            install_wheels(project, staging, lock, [wheel])
            built[package.name] = wheel
    return built


def finish(project: Project, staging: Staging) -> None:
    relocate_scripts(staging)
    install_runtime_files(staging)
    with project.reporter.stage("Compiling bytecode"):
        _compile_bytecode(project, staging)


def install_runtime_files(staging: Staging) -> None:
    copy_shipped(CONTAINERS / "prefix", staging.folder)
    copy_shipped(BENCH, staging.folder / SHARE / "bench", "*.py")


def add_records(environment: Path, plan: BuildPlan, manifest: Manifest) -> str:
    """Write the lock, the bill of materials, which is returned, and last the manifest."""
    for name, text in plan.lock.texts.items():
        overwrite(environment / SHARE / "lock" / name, text)
    sbom = render_sbom(manifest, plan.lock, _base_of(plan))
    overwrite(environment / SHARE / SBOM_FILE, sbom)
    write_atomic(environment / SHARE / MANIFEST_FILE, manifest.to_json())
    return sbom


def _compile_bytecode(project: Project, staging: Staging) -> None:
    # Packing resets every file's time, so an image's bytecode cannot be tied to it.
    packed = staging.folder != staging.prefix and staging.series != "3.6"
    for part in (staging.site_packages.parent.relative_to(staging.folder), SHARE):
        argv: process.Argv = [
            *(staging.python, "-s", "-m", "compileall", "-qq", "-f", "-j", str(project.jobs)),
            *(("--invalidation-mode", "unchecked-hash") if packed else ()),
            *("-d", staging.prefix / part, staging.folder / part),
        ]
        done = process.capture(argv, env=COMPILING, cwd=staging.work)
        # It exits with 1 for the files, in many packages, that are not meant for this Python.
        if done.code != 1 or "Traceback" in done.stderr:
            done.require("compiling bytecode")
