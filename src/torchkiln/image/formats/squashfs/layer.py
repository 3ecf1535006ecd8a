"""A layer's file: squashfs data blocks, an index in JSON, and a trailer with a checksum of both."""

import json
import os
import stat
import struct
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from torchkiln.files import CHUNK, sha256_file
from torchkiln.image.formats.squashfs.codec import BLOCK, Codec
from torchkiln.process import stop_if_asked

STORED = 1 << 24
"""Marks the size of a block that is not compressed."""

# where the index starts; the checksum
_TRAILER = struct.Struct("<QI")
_BLOCKS_IN_A_BATCH, _BATCHES_IN_FLIGHT = 8, 16


class Entry(NamedTuple):
    path: str
    mode: int
    """With the bits that give its type."""
    size: int = 0
    target: str = ""
    start: int = 0
    """Where its first block is, from the start of the layer."""
    blocks: tuple[int, ...] = ()
    fragment: int = -1
    """For a file smaller than a block: which of the layer's shared blocks holds it."""
    offset: int = 0


@dataclass(frozen=True)
class Layer:
    file: Path
    data_size: int
    entries: list[Entry]
    fragments: list[tuple[int, int]]
    """The start and size of each shared block."""
    notes: dict[str, str]


def read_layer(file: Path, codec: Codec) -> Layer | None:
    """None if it is missing or damaged."""
    try:
        with file.open("rb") as stream:
            left = stream.seek(-_TRAILER.size, os.SEEK_END)
            data_size, expected = _TRAILER.unpack(stream.read())
            stream.seek(0)
            index_size, found = left - data_size, 0
            while left and (chunk := stream.read(min(left, CHUNK))):
                found, left = codec.checksum(chunk, found), left - len(chunk)
            if found != expected or index_size < 0:
                return None
            stream.seek(data_size)
            return _layer(file, data_size, json.loads(stream.read(index_size)))
    except (OSError, ValueError):
        return None


def _layer(file: Path, data_size: int, index: dict[str, Any]) -> Layer:
    return Layer(file, data_size, list(map(Entry._make, index["entries"])), index["fragments"], index["notes"])


def write_layer(root: Path, file: Path, codec: Codec, pool: Executor, notes: dict[str, str]) -> Layer:
    """Its bytes depend on the names, contents and executable bits under `root`, and on nothing else."""
    with file.open("wb") as stream:
        blocks = _Blocks(stream, codec, pool)
        files = _Files(blocks)
        drafts = [files.add(entry, root / entry.path) for entry in _walk(root, "")]
        files.close_fragment()
        blocks.finish()
        entries = [
            entry._replace(start=blocks.starts[run.start], blocks=tuple(blocks.sizes[run.start : run.stop]))
            if run
            else entry
            for entry, run in drafts
        ]
        fragments = [(blocks.starts[number], blocks.sizes[number]) for number in files.fragments]
        index = {"entries": entries, "fragments": fragments, "notes": notes}
        text, data_size = json.dumps(index, separators=(",", ":")).encode(), stream.tell()
        stream.write(text + _TRAILER.pack(data_size, codec.checksum(text, blocks.checksum)))
    return Layer(file, data_size, entries, fragments, notes)


def _walk(folder: Path, within: str) -> Iterator[Entry]:
    """Whatever the builder's umask was, every user can read the image. Devices and the like are left out."""
    with os.scandir(folder) as listing:
        found = sorted(listing, key=lambda each: os.fsencode(each.name))
    for each in found:
        path, status = within + each.name, each.stat(follow_symlinks=False)
        if each.is_symlink():
            yield Entry(path, stat.S_IFLNK | 0o777, target=os.readlink(each.path))  # noqa: PTH115  # Path would tidy it
        elif each.is_dir():
            yield Entry(path, stat.S_IFDIR | (0o1777 if status.st_mode & stat.S_ISVTX else 0o755))
            yield from _walk(folder / each.name, f"{path}/")
        elif each.is_file():
            yield Entry(path, stat.S_IFREG | (0o755 if status.st_mode & stat.S_IXUSR else 0o644), status.st_size)


class _Blocks:
    """Compresses blocks on the pool's threads, and writes them in the order in which they came."""

    def __init__(self, stream: IO[bytes], codec: Codec, pool: Executor) -> None:
        self.count = self.checksum = 0
        self.starts: list[int] = []
        self.sizes: list[int] = []
        self._stream, self._codec, self._pool = stream, codec, pool
        self._batch: list[bytes] = []
        self._in_flight: deque[Future[list[tuple[bytes, int]]]] = deque()

    def add(self, block: bytes) -> None:
        self._batch.append(block)
        self.count += 1
        if len(self._batch) == _BLOCKS_IN_A_BATCH:
            self._send(keep=_BATCHES_IN_FLIGHT)

    def finish(self) -> None:
        self._send(keep=0)

    def _send(self, keep: int) -> None:
        stop_if_asked()
        self._in_flight.append(self._pool.submit(self._compress, self._batch))
        self._batch = []
        while len(self._in_flight) > keep:
            done, start = self._in_flight.popleft().result(), self._stream.tell()
            for data, size in done:
                self.starts.append(start)
                self.sizes.append(size)
                start += len(data)
            joined = b"".join(data for data, _ in done)
            self._stream.write(joined)
            self.checksum = self._codec.checksum(joined, self.checksum)

    def _compress(self, batch: list[bytes]) -> list[tuple[bytes, int]]:
        packed = ((block, self._codec.compress(block)) for block in batch)
        return [(small, len(small)) if small else (block, len(block) | STORED) for block, small in packed]


class _Files:
    """Cuts files into blocks. Small ones share a block, and copies of a large one share its blocks."""

    def __init__(self, blocks: _Blocks) -> None:
        self.fragments: list[int] = []
        self._blocks = blocks
        self._open = bytearray()
        self._by_size: dict[int, list[tuple[Path, range]]] = {}
        self._digests: dict[Path, str] = {}

    def add(self, entry: Entry, path: Path) -> tuple[Entry, range]:
        """The entry, and the numbers of its own blocks."""
        if not entry.size:
            return entry, range(0)
        if entry.size >= BLOCK:
            return entry, self._add_large(path, entry.size)
        if len(self._open) + entry.size > BLOCK:
            self.close_fragment()
        entry = entry._replace(fragment=len(self.fragments), offset=len(self._open))
        self._open += path.read_bytes()
        return entry, range(0)

    def close_fragment(self) -> None:
        if self._open:
            self.fragments.append(self._blocks.count)
            self._blocks.add(bytes(self._open))
            self._open.clear()

    def _add_large(self, path: Path, size: int) -> range:
        alike = self._by_size.setdefault(size, [])
        for other, run in alike:
            if self._digest(other) == self._digest(path):
                return run
        first = self._blocks.count
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                self._blocks.add(block)
        alike.append((path, range(first, self._blocks.count)))
        return alike[-1][1]

    def _digest(self, path: Path) -> str:
        if path not in self._digests:
            self._digests[path] = sha256_file(path)
        return self._digests[path]
