"""Reading the members of a tar or a zip, none of which is ever written to disk."""

import bz2
import gzip
import lzma
import marshal
import os
import stat
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, Protocol

from torchkiln.packs.members import FOLDER, LINK, Member, file_mode, not_a_file, refusal, tidy_path
from torchkiln.system.errors import InputError
from torchkiln.system.files import CHUNK

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_DAMAGE = (EOFError, OSError, ValueError, tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_ENCRYPTED, _UTF_8, _MADE_ON_UNIX = 0x1, 0x800, 3
_LONGEST_TARGET = 4096
_NEEDED_TO_READ = ("orig_filename", "header_offset", "compress_type", "compress_size", "file_size", "flag_bits", "CRC")


class Archive(Protocol):
    is_stream: bool
    """Going back in it means starting again, so its members are best read in the order of their places."""

    def members(self) -> Iterator[Member]: ...

    def content(self, member: Member) -> IO[bytes]:
        """Return a stream that stands at the member's first byte."""


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        start = file.peek(tarfile.BLOCKSIZE)
        is_plain_tar = start[257:262] == b"ustar"  # its first bytes are a file's name, and may look like anything
        decompress = next((way for magic, way in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        try:
            if decompress and not is_plain_tar:
                archive: Archive = _Tar(stack.enter_context(decompress(file)), is_stream=True)
            elif start.startswith(b"PK") and not is_plain_tar:
                archive = _Zip(stack.enter_context(zipfile.ZipFile(file)))
            else:
                archive = _Tar(file, is_stream=False)
        except (*_DAMAGE, zstd.ZstdError, NotImplementedError) as error:
            hint = "give a folder, a zip, or a tar that is plain or compressed by gzip, bzip2, xz or zstd"
            raise InputError(f"{path.name} is not a whole tar or zip ({error})", hint) from error
        yield archive


@contextmanager
def reading(path: bytes) -> Iterator[None]:
    """Name the archive or the member whose damage makes the block fail."""
    try:
        yield
    except NotImplementedError as error:
        raise refusal(path, str(error), "unpack the archive with its own tool, and pack the folder") from error
    except (*_DAMAGE, zstd.ZstdError) as error:
        raise refusal(path, f"the archive is damaged or cut short ({error})", "fetch or copy it again") from error


class _StrictHeader(tarfile.TarInfo):
    """tarfile would take a damaged or missing header for the archive's end, and drop the rest in silence."""

    __slots__ = ()

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(tar)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(error) from error


class _Tar:
    def __init__(self, stream: IO[bytes], *, is_stream: bool) -> None:
        self.is_stream, self._stream = is_stream, stream
        self._tar = tarfile.TarFile(fileobj=stream, tarinfo=_StrictHeader)
        self._sparse: dict[int, tarfile.TarInfo] = {}

    def members(self) -> Iterator[Member]:
        earlier: dict[bytes, Member] = {}
        while info := self._tar.next():
            self._tar.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            path = tidy_path(os.fsencode(info.name))
            if info.isreg():
                member = Member(path, file_mode(info.mode), info.size, b"", info.offset_data)
                if info.issparse():
                    self._sparse[member.place] = info
            elif info.isdir():
                member = Member(path, FOLDER)
            elif info.issym():
                member = Member(path, LINK, target=os.fsencode(info.linkname))
            elif not info.islnk():
                raise not_a_file(path)
            elif original := earlier.get(os.path.normpath(os.fsencode(info.linkname))):
                member = original._replace(path=path)
            else:
                reason = f"it links to {info.linkname}, which is not inside the source"
                raise refusal(path, reason, "make the archive again, with both")
            earlier[path] = member
            yield member
        while rest := self._stream.read(CHUNK):  # this also makes a decompressor check its sum
            if rest.strip(b"\0"):
                raise tarfile.ReadError("more follows its end")

    def content(self, member: Member) -> IO[bytes]:
        if member.place in self._sparse and (filled := self._tar.extractfile(self._sparse[member.place])):
            return filled
        self._stream.seek(member.place)
        return self._stream


class _Zip:
    is_stream = False

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._zip = archive
        self._headers = bytearray()
        """A million of zipfile's own would take too much memory, so each is put here as it is listed."""

    def members(self) -> Iterator[Member]:
        self._zip.NameToInfo.clear()
        (infos := self._zip.infolist()).reverse()
        while infos:
            written, place = _written_name(info := infos.pop()), len(self._headers)
            self._headers += marshal.dumps([getattr(info, name) for name in _NEEDED_TO_READ])
            path, mode = tidy_path(written), info.external_attr >> 16 if info.create_system == _MADE_ON_UNIX else 0
            if info.flag_bits & _ENCRYPTED:
                raise refusal(path, "it is encrypted", "unpack the archive with its password, and pack the folder")
            if written.endswith(b"/"):
                yield Member(path, FOLDER)
            elif stat.S_ISLNK(mode):
                yield Member(path, LINK, target=self._zip.open(info).read(_LONGEST_TARGET))
            else:
                yield Member(path, file_mode(mode), info.file_size, b"", place)

    def content(self, member: Member) -> IO[bytes]:
        info = zipfile.ZipInfo()
        for name, value in zip(_NEEDED_TO_READ, marshal.loads(memoryview(self._headers)[member.place :]), strict=True):
            setattr(info, name, value)
        return self._zip.open(info)


def _written_name(info: zipfile.ZipInfo) -> bytes:
    """Return a member's name as unzip reads it. Unix tools store a name's own bytes, and Windows ones backslashes."""
    if info.create_system == _MADE_ON_UNIX:
        return info.filename.encode("utf-8" if info.flag_bits & _UTF_8 else "cp437")
    return info.filename.replace("\\", "/").encode()
