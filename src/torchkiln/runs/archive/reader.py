"""Checking and unpacking an archive, which may be damaged, or a stranger's."""

import hashlib
import os
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.runs.archive.contents import CHECKSUMS, INDEX, InArchive, Index
from torchkiln.runs.recording import REPLAYS
from torchkiln.runs.store import Store
from torchkiln.system.cache import Bucket
from torchkiln.system.claims import scratch
from torchkiln.system.errors import InputError
from torchkiln.system.files import BUILD_FILES, CHUNK, ignore_in_git, parse_checksum_line, replacing, sha256_file
from torchkiln.system.records import read_record
from torchkiln.system.reporter import Bar

_AGAIN = "download or copy it again, or ask its authors for a new one"


def is_archive(path: Path) -> bool:
    """Return whether a file starts as our archives do. A program's output may be a tar too, or be named like one."""
    with suppress(OSError, tarfile.TarError, EOFError), tarfile.open(path) as tar:
        return INDEX in (os.path.normpath(member.name) for member in islice(tar, 2))
    return False


@contextmanager
def checked_archive(project: Project, path: Path) -> Iterator[list[InArchive]]:
    """Yield an archive's runs, having checked every file. Only the records are unpacked, and only for the block."""
    with project.cache.scratch() as work:
        _unpack(project, path, work, records_only=True)
        yield runs_in(project, work)


def unpacked_archive(project: Project, path: Path) -> list[InArchive]:
    """Check an archive, unpack it into out/replays, and return its runs."""
    ignore_in_git(project.settings.out_dir, BUILD_FILES)
    with scratch(project.settings.out_dir / REPLAYS) as work:
        _unpack(project, path, work / "all", records_only=False)
        folder = work.with_name(f"archive-{sha256_file(work / 'all' / CHECKSUMS)[:12]}")
        with suppress(FileNotFoundError):
            folder.rename(work / "earlier")
        (work / "all").rename(folder)
    for package in folder.glob("toolchain/*/*"):  # each is checked against our own lock before it is used
        if not (cached := project.cache.path(Bucket.DOWNLOADS) / sha256_file(package) / package.name).exists():
            with replacing(cached) as draft:
                shutil.copyfile(package, draft)
    return runs_in(project, folder)


def runs_in(project: Project, folder: Path) -> list[InArchive]:
    index, store = read_record(Index, folder / INDEX, f"the archive's {INDEX}", _AGAIN), Store(folder / "records")
    return [InArchive(project, store.load(entry.id), folder, entry) for entry in index.runs]


def _unpack(project: Project, path: Path, folder: Path, *, records_only: bool) -> None:
    label, found = project.label(path), dict[str, str]()
    try:
        with tarfile.open(path) as tar:
            # The names are checked first, so that nothing is written of an archive that is then refused for them.
            members: dict[str, tarfile.TarInfo] = {}
            for member in tar:
                name = _plain_name(member, label)
                if not member.isdir() and members.setdefault(name, member) is not member:
                    raise InputError(f"{label} is damaged: it has {name} twice", _AGAIN)
            if CHECKSUMS not in members:
                raise InputError(f"{label} has no {CHECKSUMS}: it is cut short, or is no archive of runs", _AGAIN)
            total = sum(member.size for member in members.values())
            with project.reporter.stage("Checking the archive", total, in_bytes=True) as bar:
                for name, member in members.items():
                    is_wanted = not records_only or name in (INDEX, CHECKSUMS) or name.startswith("records/")
                    found[name] = _copy(tar, member, folder / name if is_wanted else None, bar)
    except (tarfile.TarError, EOFError, zlib.error, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise InputError(f"{label} is damaged: {str(error).splitlines()[0].rstrip(':')}", _AGAIN) from error
    listed = dict(filter(None, map(parse_checksum_line, os.fsdecode((folder / CHECKSUMS).read_bytes()).split("\n"))))
    for name in sorted((listed.keys() | found.keys()) - {CHECKSUMS}):
        if listed.get(name) != found.get(name):
            how = "is missing" if name not in found else "has another checksum" if name in listed else "has no checksum"
            raise InputError(f"{label} is damaged: {name} {how}", _AGAIN)


def _plain_name(member: tarfile.TarInfo, label: str) -> str:
    if member.name.startswith("/") or ".." in member.name.split("/"):
        raise InputError(f"{label} is refused: the path {member.name} leaves its folder", _AGAIN)
    if not (member.isreg() or member.isdir()) or member.issparse():
        raise InputError(f"{label} is refused: {member.name} is a link, or something else than a plain file", _AGAIN)
    return os.path.normpath(member.name)


def _copy(tar: tarfile.TarFile, member: tarfile.TarInfo, target: Path | None, bar: Bar) -> str:
    """Return a member's sha256, having written it to the target if there is one."""
    digest, content = hashlib.sha256(), tar.extractfile(member)
    if target:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch(0o755 if member.mode & 0o100 else 0o644)
    with target.open("wb") if target else nullcontext() as file:
        while content and (chunk := content.read(CHUNK)):
            digest.update(chunk)
            bar.advance(len(chunk))
            if file:
                file.write(chunk)
    return digest.hexdigest()
