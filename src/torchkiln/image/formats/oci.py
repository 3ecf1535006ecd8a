"""Container images as Docker and OCI store them: tar archives of files, with every time and owner 0."""

import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path, PurePosixPath

from torchkiln.catalog.platforms import Platform
from torchkiln.image.formats.file import File
from torchkiln.system.files import read_chunks

_EPOCH = "1970-01-01T00:00:00Z"
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


def group_files(files: Sequence[File], group_of: Callable[[str], str]) -> dict[str, list[File]]:
    """Sort the files into layers by the package that owns each. Every layer gets the folders that it needs."""
    by_path, group_of = {file.path: file for file in files}, cache(group_of)
    groups: dict[str, dict[str, File]] = {}
    for file in files:
        group = groups.setdefault(group_of(file.layer), {})
        if file.path.rpartition("/")[0] not in group:
            group |= {str(each): by_path[str(each)] for each in reversed(PurePosixPath(file.path).parents[:-1])}
        group[file.path] = file
    return {name: list(group.values()) for name, group in groups.items()}


def tar_chunks(files: Iterable[File]) -> Iterator[bytes]:
    """Yield a tar archive piece by piece, so that it never has to be written to a disk."""
    for file in files:
        yield _header(file)
        yield from file.chunks()
        yield _padding(file)
    yield _END_OF_ARCHIVE


def tar_size(files: Iterable[File]) -> int:
    return sum(len(_header(file)) + file.size + len(_padding(file)) for file in files) + len(_END_OF_ARCHIVE)


def read_tar(path: Path) -> Iterator[File]:
    with tarfile.open(path) as archive:
        for member in archive:
            source = archive.getmember(member.linkname) if member.islnk() else member
            if member.issym():
                yield File(member.name, stat.S_IFLNK | 0o777, target=member.linkname)
            elif member.isdir():
                yield File(member.name, stat.S_IFDIR | member.mode)
            elif source.isfile():
                chunks = partial(read_chunks, path, source.offset_data, source.size)
                yield File(member.name, stat.S_IFREG | member.mode, source.size, chunks=chunks)


def image_config(platform: Platform, settings: Mapping[str, object], layers: Mapping[str, str]) -> dict[str, object]:
    """Return an image's configuration. `layers` has the sha256 of each layer's archive, by the layer's name."""
    return {
        "architecture": platform.oci_architecture,
        "os": "linux",
        "created": _EPOCH,
        "config": settings,
        "history": [{"created": _EPOCH, "created_by": f"torchkiln: {name}"} for name in layers],
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in layers.values()]},
    }


def _header(file: File) -> bytes:
    member = tarfile.TarInfo(file.path)
    member.type = tarfile.SYMTYPE if file.target else tarfile.DIRTYPE if stat.S_ISDIR(file.mode) else tarfile.REGTYPE
    member.mode, member.size, member.linkname = stat.S_IMODE(file.mode), file.size, file.target
    return member.tobuf(encoding="utf-8")


def _padding(file: File) -> bytes:
    return bytes(-file.size % tarfile.BLOCKSIZE)
