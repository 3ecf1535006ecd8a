"""Building an image again from the locks inside it, and comparing."""

import os
import stat
from dataclasses import replace
from pathlib import Path

from torchkiln import __version__, process
from torchkiln.conda.toolchain import tool
from torchkiln.errors import InputError, Mismatch, ToolFailed
from torchkiln.files import sha256_file
from torchkiln.image.build_sif import build_sif
from torchkiln.image.formats import sif
from torchkiln.image.manifest import PREFIX, SHARE, Manifest
from torchkiln.image.plan import plan_build
from torchkiln.image.store import Image
from torchkiln.lock.model import Lock
from torchkiln.lock.store import FILES, parse_lock
from torchkiln.project import Project
from torchkiln.records import Record


class Verdict(Record):
    path: str
    same: bool
    sha256: str
    """Of the image that was rebuilt. A signed copy has another."""
    differences: list[str]
    cautions: list[str]


def verify(project: Project, image: Image, *, offline: bool) -> Verdict:
    label, manifest = project.label(image.path), image.manifest
    if not (manifest and manifest.kind == "sif" and manifest.compress):
        raise InputError(f"{label} is not a whole SIF that torchkiln built", "only those can be built again")
    if manifest.base:
        hint = "only the built-in base is locked file by file; `torchkiln inspect --sbom` lists the packages"
        raise InputError(f"{label} stands on {manifest.base}, so its locks do not give all of its bytes", hint)
    unsquashfs = tool(project, "unsquashfs", offline=offline)
    lock = _lock_inside(unsquashfs, image.path, label)
    plan = plan_build(project, manifest.name, lock, "sif", manifest.compress, compiler=manifest.compiler)
    with project.cache.shared_lock(), project.cache.scratch() as scratch:
        work = scratch.resolve()
        # No cached layer is trusted: every package is unpacked from an archive that matches its sha256.
        build_sif(
            project, replace(plan, path=work / "again.sif"), work, work / "layers", work / "again.sif", offline=offline
        )
        with project.reporter.stage("Comparing"):
            theirs, ours = sif.object_digests(image.path), sif.object_digests(work / "again.sif")
            objects = [name for name in theirs | ours if theirs.get(name) != ours.get(name)]
            files = _differing_files(project, unsquashfs, image.path, work) if sif.FILE_SYSTEM in objects else []
            sha256 = sha256_file(work / "again.sif")
    differences = [
        *files,
        *(f"the SIF's {name} differs" for name in objects if not (files and name == sif.FILE_SYSTEM)),
    ]
    cautions = _cautions(manifest, lock, plan.id) if differences else []
    return Verdict(path=label, same=not differences, sha256=sha256, differences=differences, cautions=cautions)


def _lock_inside(unsquashfs: Path, image: Path, label: str) -> Lock:
    texts = {}
    for name in FILES:
        path = PREFIX / SHARE / "lock" / name
        done = process.capture([unsquashfs, "-offset", str(sif.file_system_start(image)), "-cat", image, path])
        if done.code:
            raise Mismatch(f"{label} is damaged: {path} cannot be read", "copy or build it again", done.stderr.strip())
        texts[name] = done.stdout
    return parse_lock(texts, f"{label}:lock")


def _differing_files(project: Project, unsquashfs: Path, image: Path, work: Path) -> list[str]:
    theirs, ours = (_contents(project, unsquashfs, each) for each in (image, work / "again.sif"))
    return [
        f"/{path} {'was added' if path not in ours else 'is missing' if path not in theirs else 'differs'}"
        for path in sorted(theirs | ours)
        if theirs.get(path) != ours.get(path)
    ]


def _contents(project: Project, unsquashfs: Path, image: Path) -> dict[str, tuple[int, str]]:
    """Each path's mode and content. A block that is damaged leaves its file short, which is then a difference."""
    found = {}
    with project.cache.scratch() as folder:
        options = ["-no-xattrs", "-no-progress", "-ignore-errors", "-processors", str(project.jobs)]
        offset = str(sif.file_system_start(image))
        done = process.capture([unsquashfs, *options, "-offset", offset, "-dest", folder / "root", image])
        if "No space left" in done.stderr:
            raise ToolFailed("the images differ, but there is no room to find where", "move TORCHKILN_CACHE", done.tail)
        for parent, folders, files in os.walk(folder / "root"):
            for path in (Path(parent, name) for name in folders + files):
                mode = path.lstat().st_mode
                content = (
                    str(path.readlink()) if stat.S_ISLNK(mode) else sha256_file(path) if stat.S_ISREG(mode) else ""
                )
                found[str(path.relative_to(folder / "root"))] = (mode, content)
    return found


def _cautions(manifest: Manifest, lock: Lock, build_id: str) -> list[str]:
    """Innocent reasons for a difference."""
    cautions = []
    if manifest.id != build_id:
        other = manifest.torchkiln if manifest.torchkiln != __version__ else f"another revision of {__version__}"
        cautions.append(f"this torchkiln is {__version__}, and the one that built it was {other}")
    if built := [package.name for package in lock.record.pip if package.from_source]:
        cautions.append(f"{', '.join(built)} had to be built from source, which need not give the same bytes")
    return cautions
