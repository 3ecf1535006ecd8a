"""Writing an archive. It holds no time, owner or path of its own, so the same runs give the same bytes."""

import hashlib
import os
import tarfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from torchkiln.conda.toolchain import toolchain_downloads
from torchkiln.project.model import Project
from torchkiln.runs import code
from torchkiln.runs.archive.contents import CHECKSUMS, INDEX, ArchivedRun, Index, output_member
from torchkiln.runs.archive.readme import readme
from torchkiln.runs.archive.screening import Screen
from torchkiln.runs.comparison import has_values
from torchkiln.runs.digests import files_in
from torchkiln.runs.sources import InProject
from torchkiln.runs.store import Run
from torchkiln.system.errors import InputError, ToolFailed
from torchkiln.system.files import checksum_line, read_chunks, replacing, stays_inside, write_atomic
from torchkiln.system.reporter import Bar
from torchkiln.system.text import brief

Members = Iterator[tuple[str, Path]]


def gather(project: Project, sources: Sequence[InProject], work: Path, *, with_inputs: bool) -> dict[str, Path]:
    """Return the file behind each member of the archive, by the member's name. `work` takes those that are made."""
    members: dict[str, Path] = {}
    entries = []
    for source in sources:
        run, image = source.run, source.image()
        if image.kind not in ("sif", "sqsh"):
            message = f"run {run.id} used an image of the format {image.kind}, which plain Apptainer cannot start"
            raise InputError(message, "archive a run that used a SIF")
        restored, screen = work / run.id, Screen.of(project, run)
        gaps = code.write_code(project, run, restored)
        name = f"images/{run.record.image.id or run.record.image.sha256}.{image.kind}"
        if name not in members:
            screen.require_of_the_image(image)
        files = {inner: restored / inner for inner, _ in files_in(restored) if stays_inside(restored / inner, restored)}
        left_out = [inner for inner, path in files.items() if not screen.passes(inner, path)]
        lacks = (f"the archive lacks {inner}, which may hold a secret" for inner in left_out)
        entries.append(ArchivedRun(id=run.id, image=name, gaps=(*gaps, *lacks)))
        members |= {name: image.path, **dict(_records(run, screen, left_out)), **dict(_outputs(source, screen))}
        members |= {f"code/{run.id}/{inner}": path for inner, path in files.items() if inner not in left_out}
        if extras := source.extras():
            members |= {n: p for n, p in _below(f"extras/{run.id}", Path(extras.folder)) if "/__pycache__/" not in n}
        members |= dict(_models(source, work, with_inputs=with_inputs))
        members |= dict(_inputs(source, screen, restored) if with_inputs else ())
        for gap in (*gaps, *(f"{name} is left out" for name in run.store.tree(run.record.code.tree).withheld)):
            project.reporter.warn(f"run {run.id}: {gap}")
    _warn_of_absent_neighbours(project, [source.run for source in sources])
    members |= {f"toolchain/{path.parent.name}/{path.name}": path for path in toolchain_downloads(project)}
    write_atomic(work / INDEX, Index(runs=tuple(entries)).to_json())
    runs = [(source.run, entry.image) for source, entry in zip(sources, entries, strict=True)]
    write_atomic(work / "README.md", os.fsencode(readme(runs, with_inputs=with_inputs)))
    return {"README.md": work / "README.md", INDEX: work / INDEX, **dict(sorted(members.items()))}


def write_archive(project: Project, members: Mapping[str, Path], target: Path) -> str:
    """Write the tar file, whole or not at all, and return its sha256."""
    total, sums, whole = sum(path.stat().st_size for path in members.values()), [], hashlib.sha256()
    stage = project.reporter.stage("Archiving", total, in_bytes=True)
    with stage as bar, replacing(target) as draft, draft.open("wb") as file:
        tar = _Tar(file, whole, bar)
        for name, path in members.items():
            is_program = name.startswith(("code/", "extras/")) and os.access(path, os.X_OK)
            digest = tar.add(name, path.stat().st_size, read_chunks(path), 0o755 if is_program else 0o644)
            sums.append(checksum_line(digest, name))
        tar.add(CHECKSUMS, sum(map(len, sums)), sums, 0o644)
        tar.write(bytes(tarfile.RECORDSIZE))
        file.flush()
        os.fsync(file.fileno())
    return whole.hexdigest()


class _Tar:
    """Writes members, and hashes each of them and the whole in the same pass."""

    def __init__(self, file: IO[bytes], whole: "hashlib._Hash", bar: Bar) -> None:
        self._file, self._whole, self._bar = file, whole, bar

    def write(self, data: bytes) -> None:
        self._file.write(data)
        self._whole.update(data)

    def add(self, name: str, size: int, chunks: Iterable[bytes], mode: int) -> str:
        header, digest, left = tarfile.TarInfo(name), hashlib.sha256(), size
        header.size, header.mode = size, mode
        self.write(header.tobuf(tarfile.GNU_FORMAT))
        for chunk in chunks:
            self.write(chunk)
            digest.update(chunk)
            self._bar.advance(len(chunk))
            left -= len(chunk)
        if left:
            raise ToolFailed(f"{name} changed while it was archived", "try again when nothing writes to it")
        self.write(bytes(-size % tarfile.BLOCKSIZE))
        return digest.hexdigest()


def _warn_of_absent_neighbours(project: Project, runs: Sequence[Run]) -> None:
    present = {run.id for run in runs}
    for run in runs:
        if absent := sorted({other for others in run.shared_outputs.values() for other in others} - present):
            message = f"run {run.id} lists outputs that {brief(absent)} may have written at the same time"
            project.reporter.warn(f"{message}; archive them together, or a replay will find those files missing")


def _below(name: str, top: Path) -> Members:
    """Yield a file, or the files in a folder. What a link leads to takes its place."""
    return ((f"{name}/{inner}" if inner else name, top / inner) for inner, _ in files_in(top))


def _records(run: Run, screen: Screen, left_out: Collection[str]) -> Members:
    """Yield the record and the stored files that it names, except for the code that is left out."""
    store, record = run.store, run.record
    own = (store.record_path(run.id), store.outcome_path(run.id))
    for path in own:
        screen.require(screen.project.label(path), read_chunks(path), "edit the secret out of that file")
    stored = {tree for tree in (record.code.tree, record.image.tree) if tree}
    stored |= {digest for name, digest in store.tree(record.code.tree).files.items() if name not in left_out}
    stored |= set(store.tree(record.image.tree).files.values())
    listings = (path for digest in run.inputs.values() if digest and (path := store.object_path(digest)).exists())
    for path in (*own, *map(store.object_path, stored), *listings):
        yield f"records/{path.relative_to(store.folder)}", path


def _outputs(source: InProject, screen: Screen) -> Members:
    for place, digest in source.run.outputs.items():
        if not (path := source.original(place)):
            source.project.reporter.warn(f"{place} is gone or has changed, so a replay can compare only its digest")
        elif has_values(path) and screen.passes(place, path):
            yield output_member(place, digest), path


def _inputs(source: InProject, screen: Screen, restored: Path) -> Members:
    """Yield the inputs' files. None can be left out, since a replay refuses an input that has changed."""
    for place, top in source.checked_inputs(restored).items():
        for name, path in _below(place, top):
            screen.require(name, read_chunks(path), "leave out --with-inputs, and hand over the data by itself")
        yield from _below(f"inputs/{source.run.inputs[place]}", top)


def _models(source: InProject, work: Path, *, with_inputs: bool) -> Members:
    hub, packed = source.hub(), Path("models/hub")
    for each in source.run.models:
        if each.kind == "model" or with_inputs:
            yield from _below(str(each.files_in(packed)), each.files_in(hub))
            write_atomic(work / each.commit, each.commit)
            yield str(each.main_in(packed)), work / each.commit
