"""The processes that read, compress and check a pack's blocks. Threads would spend their time waiting for the GIL."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar
from zlib import crc32

from torchkiln.image.formats.squashfs.codec import BLOCK, Codec
from torchkiln.image.formats.squashfs.layer import STORED
from torchkiln.packs.members import has_changed, unreadable
from torchkiln.system.errors import ToolFailed

K = TypeVar("K")
T = TypeVar("T")
R = TypeVar("R")

Piece = bytes | tuple[bytes, int, int]
"""This is a file or a part of one: its bytes, or else its path in the folder, where it starts, and its length."""

# JPEG, PNG, GIF, Ogg, FLAC, MP3, gzip, zstd, xz and bzip2 files begin so.
_COMPRESSED = (
    b"\xff\xd8\xff",
    b"\x89PNG",
    b"GIF8",
    b"OggS",
    b"fLaC",
    b"ID3",
    b"\x1f\x8b",
    b"(\xb5/\xfd",
    b"\xfd7z",
    b"BZh",
)
_SAMPLE = 2048
_WORTH_IT = 0.9
"""A block that keeps more of its size is stored as it is, since every epoch would have to decompress it."""

_codec: Codec


class Blocks(NamedTuple):
    data: bytes
    sizes: list[int]
    checksums: list[int]
    """These are of the content, before it was compressed."""


class Workers:
    def __init__(self, pool: ProcessPoolExecutor, count: int) -> None:
        self._pool, self._ahead = pool, 2 * count + 1

    def map(self, function: Callable[[T], R], tasks: Iterable[tuple[K, T]]) -> Iterator[tuple[K, R]]:
        """Yield each task's key with its result, in order. Only a few are taken ahead, to bound the memory."""
        in_flight: deque[tuple[K, Future[R]]] = deque()
        for key, task in tasks:
            in_flight.append((key, self._pool.submit(function, task)))
            if len(in_flight) > self._ahead:
                oldest, future = in_flight.popleft()
                yield oldest, future.result()
        yield from ((key, future.result()) for key, future in in_flight)


@contextmanager
def started_workers(count: int, codec: Codec) -> Iterator[Workers]:
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (codec,))
    try:
        pool.submit(int).result()  # this forks them all, while this process is still small
        yield Workers(pool, count)
    except BrokenProcessPool as error:
        raise ToolFailed("a process that packs was killed", "if memory ran out, lower TORCHKILN_JOBS") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(codec: Codec) -> None:
    global _codec
    _codec = codec
    for number in (signal.SIGINT, signal.SIGHUP):  # the terminal sends these to us all, and the parent tidies up
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def compress(root: bytes, pieces: list[Piece]) -> Blocks:
    parts, sizes, checksums = [], [], []
    for piece in pieces:
        content = piece if isinstance(piece, bytes) else _read(root, *piece)
        is_compressed = content.startswith(_COMPRESSED)
        for start in range(0, len(content), BLOCK):
            block = content[start : start + BLOCK]
            small = None if is_compressed else _smaller(block)
            parts.append(small or block)
            sizes.append(len(small) if small else len(block) | STORED)
            checksums.append(crc32(block))
    return Blocks(b"".join(parts), sizes, checksums)


def _read(root: bytes, path: bytes, start: int, length: int) -> bytes:
    try:
        file = os.open(root + b"/" + path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            content = os.pread(file, length, start)
        finally:
            os.close(file)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(content) != length:
        raise has_changed(path)
    return content


def _smaller(block: bytes) -> bytes | None:
    """Return a block in compressed form, if that is worth it. A large one is first judged by a sample."""
    middle = len(block) // 2
    if len(block) > 4 * _SAMPLE and not _smaller(block[middle : middle + _SAMPLE]):
        return None
    small = _codec.compress(block)
    return small if small and len(small) < _WORTH_IT * len(block) else None


def read_checksums(pack: Path, blocks: tuple[int, Iterable[int]]) -> list[int]:
    """Return the checksums of the blocks that have this start and these sizes, or none if one is damaged."""
    start, sizes = blocks
    with pack.open("rb", buffering=8 * BLOCK) as file, suppress(ToolFailed):
        file.seek(start)
        found = ((file.read(size & ~STORED), size & STORED) for size in sizes)
        return [crc32(block if stored else _codec.decompress(block)) for block, stored in found]
    return []
