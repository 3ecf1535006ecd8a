"""A layer's file: squashfs data blocks, an index in JSON, and a trailer with a checksum of both."""

import json
import struct
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from torchkiln.image.formats.file import walk_folder
from torchkiln.image.formats.squashfs.codec import BLOCK, Codec
from torchkiln.image.formats.squashfs.startup import Kind, kind_of, startup_ranges
from torchkiln.system.files import read_chunks, sha256_file
from torchkiln.system.tasks import stop_if_asked

STORED = 1 << 24
"""This marks the size of a block that is not compressed."""

# where the index starts; the checksum
_TRAILER = struct.Struct("<QI")
_BLOCKS_IN_A_BATCH, _BATCHES_IN_FLIGHT = 8, 16


class Entry(NamedTuple):
    path: str
    mode: int
    """The mode includes the bits that give the file's type."""
    size: int = 0
    target: str = ""
    start: int = 0
    """This is where its first block is, from the start of the layer."""
    blocks: tuple[int, ...] = ()
    fragment: int = -1
    """A file that is smaller than a block lies in this one of the layer's shared blocks."""
    offset: int = 0


@dataclass(frozen=True)
class Layer:
    file: Path
    data_size: int
    entries: list[Entry]
    fragments: list[tuple[int, int]]
    """These give the start and size of each shared block."""
    gpu_code: Sequence[str] = ()
    """Its libraries hold code for these GPUs."""
    archive_size: int = 0
    """It was made from archives of this size. That decides its place in an image, and is known before it is made."""


def read_layer(file: Path, codec: Codec) -> Layer | None:
    """Open a cached layer. Return None if it is missing or damaged."""
    try:
        end = file.stat().st_size - _TRAILER.size
        data_size, expected = _TRAILER.unpack(b"".join(read_chunks(file, end)))
        found = 0
        for chunk in read_chunks(file, 0, end):
            found = codec.checksum(chunk, found)
        if found != expected or data_size > end:
            return None
        index = json.loads(b"".join(read_chunks(file, data_size, end - data_size)))
        entries = list(map(Entry._make, index["entries"]))
        return Layer(file, data_size, entries, index["fragments"], index["gpu_code"], index["archive_size"])
    except (OSError, ValueError, KeyError):
        return None


def write_layer(
    root: Path, file: Path, codec: Codec, pool: Executor, gpu_code: Sequence[str] = (), archive_size: int = 0
) -> Layer:
    """Pack a folder. The layer's data depends on names, contents and executable bits, and on nothing else."""
    with file.open("wb") as stream:
        blocks = _Blocks(stream, codec, pool)
        files = _Files(blocks)
        drafts = [files.add(Entry(f.path, f.public_mode, f.size, f.target), root / f.path) for f in walk_folder(root)]
        files.close_fragments()
        blocks.finish()
        entries = [
            entry._replace(start=blocks.starts[run.start], blocks=tuple(blocks.sizes[run.start : run.stop]))
            if run
            else entry
            for entry, run in drafts
        ]
        fragments = [(blocks.starts[number], blocks.sizes[number]) for number in files.fragments]
        index = {"entries": entries, "fragments": fragments, "gpu_code": gpu_code, "archive_size": archive_size}
        text, data_size = json.dumps(index, separators=(",", ":")).encode(), stream.tell()
        stream.write(text + _TRAILER.pack(data_size, codec.checksum(text, blocks.checksum)))
    return Layer(file, data_size, entries, fragments, gpu_code, archive_size)


class _Blocks:
    """Compresses blocks on the pool's threads, and writes them in the order in which they came."""

    def __init__(self, stream: IO[bytes], codec: Codec, pool: Executor) -> None:
        self.count = self.checksum = 0
        self.starts: list[int] = []
        self.sizes: list[int] = []
        self._stream, self._codec, self._pool = stream, codec, pool
        self._batch: list[tuple[bytes, bool]] = []
        self._in_flight: deque[Future[list[tuple[bytes, int]]]] = deque()

    def add(self, block: bytes, *, stored: bool) -> None:
        self._batch.append((block, stored))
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

    def _compress(self, batch: list[tuple[bytes, bool]]) -> list[tuple[bytes, int]]:
        packed = ((block, None if stored else self._codec.compress(block)) for block, stored in batch)
        return [(small, len(small)) if small else (block, len(block) | STORED) for block, small in packed]


@dataclass
class _OpenFragment:
    number: int
    content: bytearray = field(default_factory=bytearray)


class _Files:
    """Cuts files into blocks. Small ones of one kind share a block, and copies of a large one share its blocks."""

    def __init__(self, blocks: _Blocks) -> None:
        self.fragments: list[int] = []
        """This has the number of each fragment's block."""
        self._blocks = blocks
        self._open: dict[Kind, _OpenFragment] = {}
        self._by_size: dict[int, list[tuple[Path, range]]] = {}
        self._digests: dict[Path, str] = {}

    def add(self, entry: Entry, path: Path) -> tuple[Entry, range]:
        """Add a file's content. Return its entry and the numbers of the blocks that are its own."""
        if not entry.size:
            return entry, range(0)
        if entry.size >= BLOCK:
            return entry, self._add_large(path, entry.size)
        kind = kind_of(entry.path)
        if kind in self._open and len(self._open[kind].content) + entry.size > BLOCK:
            self._close(kind)
        if kind not in self._open:
            self._open[kind] = _OpenFragment(len(self.fragments))
            self.fragments.append(-1)
        fragment = self._open[kind]
        entry = entry._replace(fragment=fragment.number, offset=len(fragment.content))
        fragment.content += path.read_bytes()
        return entry, range(0)

    def close_fragments(self) -> None:
        for kind in list(self._open):
            self._close(kind)

    def _close(self, kind: Kind) -> None:
        fragment = self._open.pop(kind)
        self.fragments[fragment.number] = self._blocks.count
        self._blocks.add(bytes(fragment.content), stored=kind is Kind.STARTUP_BYTECODE)

    def _add_large(self, path: Path, size: int) -> range:
        alike = self._by_size.setdefault(size, [])
        for other, run in alike:
            if self._digest(other) == self._digest(path):
                return run
        first, ranges = self._blocks.count, startup_ranges(path)
        with path.open("rb") as file:
            while block := file.read(BLOCK):
                middle = file.tell() - len(block) // 2
                self._blocks.add(block, stored=any(middle in each for each in ranges))
        alike.append((path, range(first, self._blocks.count)))
        return alike[-1][1]

    def _digest(self, path: Path) -> str:
        if path not in self._digests:
            self._digests[path] = sha256_file(path)
        return self._digests[path]
