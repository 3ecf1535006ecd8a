"""Writing a pack, and reading it back.

Each file has blocks of its own, in the order of a walk. So reading one file decompresses no other, and the bytes of a
pack do not depend on the order of an archive.
"""

from array import array
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import IO
from zlib import crc32

from torchkiln.image.formats.squashfs.codec import BLOCK, Codec
from torchkiln.image.formats.squashfs.layer import STORED
from torchkiln.image.formats.squashfs.tables import SUPERBLOCK, Children, Tables
from torchkiln.packs.archives import Archive, reading
from torchkiln.packs.members import FOLDER, LINK, Member
from torchkiln.packs.workers import Blocks, Piece, Workers, compress, read_checksums
from torchkiln.system.files import read_chunks
from torchkiln.system.reporter import Bar

_PIECE = 16 * BLOCK
_BLOCKS_IN_A_BATCH, _BLOCKS_IN_A_CHECK = 512, 512


class PackWriter:
    def __init__(self, source: bytes | Archive, members: Sequence[Member], workers: Workers) -> None:
        """The source is a folder's path or an archive, and its members are in the order of a walk."""
        self._source, self._members, self._workers = source, members, workers
        # A million files must fit in memory, so these are arrays. The last two have an item for each block.
        self._first_blocks = array("Q", accumulate((-(-member.size // BLOCK) for member in members), initial=0))
        self._sizes, self._checksums = (array("I", [0]) * self._first_blocks[-1] for _ in range(2))
        self._tables_checksum = 0
        self._order = array("Q", (number for number, member in enumerate(members) if member.size))
        self.passes = 1
        """A stream in another order is read twice, since no block has its place until all have their sizes."""
        if not isinstance(source, bytes) and source.is_stream:
            self.passes += any(members[a].place >= members[b].place for a, b in pairwise(self._order))
            self._order = array("Q", sorted(self._order, key=lambda number: members[number].place))

    def write_data(self, file: IO[bytes], bar: Bar) -> None:
        file.seek(SUPERBLOCK.size)
        for _, blocks in self._compressed(bar):
            if self.passes == 1:
                file.write(blocks.data)
        if self.passes == 2:
            starts, measured = self._block_starts(), self._sizes[:]
            for numbers, blocks in self._compressed(bar):
                rest = memoryview(blocks.data)
                for number in numbers:
                    file.seek(starts[number])
                    rest = rest[file.write(rest[: measured[number] & ~STORED]) :]

    def write_tables(self, file: IO[bytes], codec: Codec) -> None:
        tables, starts = Tables(codec, for_random_reads=True), self._block_starts()
        trail: list[tuple[bytes, int, Children]] = [(b"", 1, Children())]  # each open folder, with its number

        def close_folder() -> None:
            path, number, children = trail.pop()
            trail[-1][2].append(tables.add_folder(path.rpartition(b"/")[2], number, FOLDER, trail[-1][1], children))

        for number, (member, (first, end)) in enumerate(
            zip(self._members, pairwise(self._first_blocks), strict=True), 2
        ):
            within, _, name = member.path.rpartition(b"/")
            while trail[-1][0] != within:
                close_folder()
            if member.mode == FOLDER:
                trail.append((member.path, number, Children()))
            elif member.mode == LINK:
                trail[-1][2].append(tables.add_link(name, number, LINK, member.target))
            else:
                blocks = self._sizes[first:end]
                trail[-1][2].append(tables.add_file(name, number, member.mode, member.size, starts[first], blocks))
        while len(trail) > 1:
            close_folder()
        root = tables.add_folder(b"", 1, FOLDER, len(self._members) + 2, trail.pop()[2])
        superblock, rest = tables.finish(root, starts[-1])
        for place, content in (0, superblock), (starts[-1], rest):
            file.seek(place)
            file.write(content)
            self._tables_checksum = crc32(content, self._tables_checksum)

    def reads_back(self, pack: Path, bar: Bar) -> bool:
        """Say whether every block gives what was read from the source, and the tables are as they were written."""
        starts, count, checksum = self._block_starts(), len(self._sizes), 0
        spans = [slice(*ends) for ends in pairwise([*range(0, count, _BLOCKS_IN_A_CHECK), count])]
        tasks = ((span, (starts[span.start], self._sizes[span])) for span in spans)
        for span, found in self._workers.map(partial(read_checksums, pack), tasks):
            if found != self._checksums[span].tolist():
                return False
            bar.advance(starts[span.stop] - starts[span.start])
        for part in read_chunks(pack, 0, SUPERBLOCK.size), read_chunks(pack, starts[-1]):
            for chunk in part:
                checksum = crc32(chunk, checksum)
        bar.advance(pack.stat().st_size - starts[-1] + SUPERBLOCK.size)
        return checksum == self._tables_checksum

    def _block_starts(self) -> "array[int]":
        return array("Q", accumulate((size & ~STORED for size in self._sizes), initial=SUPERBLOCK.size))

    def _compressed(self, bar: Bar) -> Iterator[tuple[list[int], Blocks]]:
        """Yield the blocks, a batch at a time, with their numbers. Their sizes and checksums are noted."""
        root = self._source if isinstance(self._source, bytes) else b""
        for (numbers, length), blocks in self._workers.map(partial(compress, root), self._batches()):
            for number, size, checksum in zip(numbers, blocks.sizes, blocks.checksums, strict=True):
                self._sizes[number], self._checksums[number] = size, checksum
            bar.advance(length)
            yield numbers, blocks

    def _batches(self) -> Iterator[tuple[tuple[list[int], int], list[Piece]]]:
        """Yield enough pieces to be worth sending, after the numbers of their blocks and their length."""
        numbers: list[int] = []
        pieces, total = [], 0
        for number, start, length, piece in self._pieces():
            first = self._first_blocks[number]
            numbers += range(first + start // BLOCK, first - (start + length) // -BLOCK)
            pieces.append(piece)
            total += length
            if total >= _PIECE or len(numbers) >= _BLOCKS_IN_A_BATCH:
                yield (numbers, total), pieces
                numbers, pieces, total = [], [], 0
        yield (numbers, total), pieces

    def _pieces(self) -> Iterator[tuple[int, int, int, Piece]]:
        """Yield each piece, after its member's number, its start and its length."""
        source, members = self._source, self._members
        if isinstance(source, bytes):
            for number in self._order:
                path, _, size, _, _ = members[number]
                for start in range(0, size, _PIECE):
                    length = min(_PIECE, size - start)
                    yield number, start, length, (path, start, length)
            return
        # A tar's hard links share a place, which a stream cannot go back to.
        for _, group in groupby(self._order, lambda number: members[number].place if source.is_stream else number):
            numbers = list(group)
            member = members[numbers[0]]
            with reading(member.path):
                stream = source.content(member)
                for start in range(0, member.size, _PIECE):
                    length = min(_PIECE, member.size - start)
                    if len(content := stream.read(length)) != length:
                        raise EOFError("the file ends too soon")
                    yield from ((number, start, length, content) for number in numbers)
