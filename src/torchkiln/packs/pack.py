"""From a folder or an archive to a pack that has been read back."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.conda.toolchain import toolchain
from torchkiln.image.formats.squashfs.codec import Codec
from torchkiln.image.formats.squashfs.tables import SUPERBLOCK, is_for_random_reads
from torchkiln.packs import folder
from torchkiln.packs.archives import Archive, open_archive, reading
from torchkiln.packs.members import FILE, PROGRAM, Member, as_a_tree, has_changed, refuse_links_that_leave
from torchkiln.packs.workers import Workers, started_workers
from torchkiln.packs.writer import PackWriter
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError, ToolFailed
from torchkiln.system.files import read_chunks, replacing
from torchkiln.system.tasks import in_parallel


@dataclass(frozen=True)
class Packed:
    path: str
    files: int
    source_bytes: int
    bytes: int | None = None
    """A dry run has none."""


@dataclass(frozen=True)
class _Listing:
    source: bytes | Archive
    members: list[Member]
    refuse_changes: Callable[[], None]


def pack(project: Project, source: Path, output: Path, *, dry_run: bool) -> Packed:
    label, source, output = project.label(output), Path(os.path.realpath(source)), Path(os.path.realpath(output))
    _refuse_a_wrong_place(project, source, output)
    with ExitStack() as stack:
        if not dry_run:
            codec = Codec(toolchain(project) / "lib", "gzip")  # every kernel and runtime reads gzip
            workers = stack.enter_context(started_workers(project.jobs, codec))
        with project.reporter.stage(f"Listing {project.label(source)}"):
            listing = _list_folder(source) if source.is_dir() else _list_archive(source, stack)
            refuse_links_that_leave(listing.members)
        sizes = [member.size for member in listing.members if member.mode in (FILE, PROGRAM)]
        packed = Packed(label, len(sizes), sum(sizes))
        if not packed.files:
            raise InputError(f"{project.label(source)} holds no file", "is it the right one, and is its disk mounted?")
        if dry_run:
            return packed
        try:
            with replacing(output) as draft:
                # Whoever cannot read the source must not be able to read its pack.
                draft.touch(0o600 | source.stat().st_mode & 0o066, exist_ok=False)
                _write(project, listing, draft, codec, workers, packed)
        except OSError as error:
            hint = "give --output a place that you can write to, and that has room"
            raise ToolFailed(f"cannot write {label}: {error.strerror}", hint) from error
    return replace(packed, bytes=output.stat().st_size)


def _refuse_a_wrong_place(project: Project, source: Path, output: Path) -> None:
    if not (source.is_dir() or source.is_file()):
        what = "is neither a folder nor a file" if source.exists() else "does not exist"
        raise InputError(f"{project.label(source)} {what}", "give a folder, a tar or a zip")
    if output.is_relative_to(source):
        raise InputError(f"{project.label(output)} would be part of its own source", "give --output another place")
    if output.exists():
        start = b"".join(read_chunks(output, 0, SUPERBLOCK.size)) if output.is_file() else b"?"
        if start and not is_for_random_reads(start):
            message = f"{project.label(output)} exists, and is not a pack of torchkiln's"
            raise InputError(message, "give --output another name, or remove it")


def _list_folder(source: Path) -> _Listing:
    members = list(folder.walk(root := bytes(source)))
    return _Listing(root, members, lambda: folder.refuse_changes(root, members))


def _list_archive(source: Path, stack: ExitStack) -> _Listing:
    before, name = source.stat(), os.fsencode(source.name)

    def refuse_changes() -> None:
        now = source.stat() if source.exists() else None
        if not now or (now.st_size, now.st_ctime_ns) != (before.st_size, before.st_ctime_ns):
            raise has_changed(name)

    archive = stack.enter_context(open_archive(source))
    with reading(name):
        return _Listing(archive, as_a_tree(archive.members()), refuse_changes)


def _write(project: Project, listing: _Listing, draft: Path, codec: Codec, workers: Workers, packed: Packed) -> None:
    writer, reporter = PackWriter(listing.source, listing.members, workers), project.reporter
    with draft.open("r+b") as file:
        label = "Packing" if writer.passes == 1 else "Packing, in two passes"
        with reporter.stage(label, packed.source_bytes * writer.passes, in_bytes=True) as bar:
            writer.write_data(file, bar)
            writer.write_tables(file, codec)
            file.flush()
            in_parallel([lambda: os.fsync(file.fileno()), listing.refuse_changes])
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # so that it is read back from the disk
    with reporter.stage("Reading it back", draft.stat().st_size, in_bytes=True) as bar:
        if not writer.reads_back(draft, bar):
            raise ToolFailed(f"{packed.path} does not read back as it was written", "try another disk")
