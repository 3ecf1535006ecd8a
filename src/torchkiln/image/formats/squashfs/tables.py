"""The superblock and the tables of squashfs 4.0, with every time and owner 0."""

import io
import os
import stat
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, count
from math import isqrt
from typing import NamedTuple

from torchkiln.image.formats.squashfs.codec import BLOCK, Codec
from torchkiln.image.formats.squashfs.layer import Layer
from torchkiln.image.formats.squashfs.tree import Node, Tree

# magic, inodes, time, block size, fragments; compressor, log of the block size, flags, ids, version;
# root inode, bytes used, and where the id, xattr, inode, directory, fragment and export tables are
SUPERBLOCK = struct.Struct("<4s4I6H8Q")

# type, permissions, owner, group, time, number
_INODE = struct.Struct("<4H2I")
# where its inode is in the block, its number from the run's first, its type, the length of its name less one
_ENTRY = struct.Struct("<HhHH")
_FOLDER, _FILE, _LINK = 1, 2, 3
# Only the extended forms have room for a large folder, or for a file beyond 4 GiB.
_EXTENDED = 7
_PLAIN_TABLES, _NO_XATTRS = 0x1, 0x200
_NONE_32, _NONE_64 = 2**32 - 1, 2**64 - 1
_METADATA_BLOCK, _UNCOMPRESSED = 8192, 0x8000
_MOST_IN_A_RUN, _FEWEST_IN_AN_INDEXED_RUN, _MOST_IN_AN_INDEX = 256, 16, 0xFFFF
ALIGNMENT = 4096
"""A file system can share a layer's bytes with the cache only if they start at one of its own blocks."""


def in_order_of_data(layers: Iterable[Layer]) -> list[Layer]:
    """Return the layers as their data lies in an image. The largest come first, as they are also made first."""
    return sorted(layers, key=lambda layer: -layer.archive_size)


def layer_starts(layers: Sequence[Layer]) -> list[int]:
    """Return where the data of each of these layers goes, and last where whatever follows them does."""
    return list(accumulate((layer.data_size + -layer.data_size % ALIGNMENT for layer in layers), initial=ALIGNMENT))


class _Table:
    """Metadata in blocks of 8 KiB, which are compressed if there is a codec."""

    def __init__(self, codec: Codec | None) -> None:
        self.block_starts: list[int] = []
        self._codec = codec
        self._packed, self._open = bytearray(), bytearray()

    @property
    def position(self) -> tuple[int, int]:
        """Return the start of the current block, and the offset in it once it is unpacked."""
        return len(self._packed), len(self._open)

    def write(self, data: bytes) -> None:
        self._open += data
        while len(self._open) >= _METADATA_BLOCK:
            self._pack()

    def finish(self) -> bytearray:
        if self._open:
            self._pack()
        return self._packed

    def _pack(self) -> None:
        block = bytes(self._open[:_METADATA_BLOCK])
        del self._open[:_METADATA_BLOCK]
        small = self._codec.compress(block) if self._codec else None
        self.block_starts.append(len(self._packed))
        self._packed += struct.pack("<H", len(small) if small else len(block) | _UNCOMPRESSED) + (small or block)


class Listed(NamedTuple):
    """An inode as its folder lists it."""

    name: bytes
    kind: int
    number: int
    block: int
    offset: int


class Children:
    """A folder's entries, in the order of their names. They are kept packed, since there may be a million."""

    _ROW = struct.Struct("<BIIHH")

    def __init__(self, entries: Iterable[Listed] = ()) -> None:
        self.count = self.folders = 0
        self._rows, self._names = bytearray(), bytearray()
        for entry in entries:
            self.append(entry)

    def append(self, entry: Listed) -> None:
        self._rows += self._ROW.pack(*entry[1:], len(entry.name))
        self._names += entry.name
        self.count, self.folders = self.count + 1, self.folders + (entry.kind == _FOLDER)

    def __iter__(self) -> Iterator[Listed]:
        names = io.BytesIO(self._names)
        return (Listed(names.read(length), *fields) for *fields, length in self._ROW.iter_unpack(self._rows))


class Tables:
    """Takes the inodes one by one. A folder's comes after those of its children, since it points at them.

    Tables `for_random_reads` are not compressed, and give each large folder an index.
    """

    def __init__(self, codec: Codec, *, for_random_reads: bool = False) -> None:
        self._codec, self._for_random_reads = codec, for_random_reads
        self._inodes, self._folders = (_Table(None if for_random_reads else codec) for _ in range(2))
        self._count = 0

    def add_file(
        self,
        name: bytes,
        number: int,
        mode: int,
        size: int,
        start: int,
        blocks: Sequence[int],
        fragment: int = _NONE_32,
        offset: int = 0,
    ) -> Listed:
        body = struct.pack(f"<3Q{4 + len(blocks)}I", start, size, 0, 1, fragment, offset, _NONE_32, *blocks)
        return self._add(name, _FILE, number, mode, body)

    def add_link(self, name: bytes, number: int, mode: int, target: bytes) -> Listed:
        return self._add(name, _LINK, number, mode, struct.pack("<2I", 1, len(target)) + target)

    def add_folder(self, name: bytes, number: int, mode: int, parent: int, children: Children) -> Listed:
        (block, offset), size, unindexed = self._folders.position, 0, 0
        index: list[bytes] = []
        # A reader goes through the index and then through one run, which is quickest if they are about as long.
        gap = max(_FEWEST_IN_AN_INDEXED_RUN, isqrt(children.count)) if self._for_random_reads else sys.maxsize
        for run in _runs(children, min(gap, _MOST_IN_A_RUN)):
            if unindexed >= gap and len(index) < _MOST_IN_AN_INDEX:
                index.append(struct.pack("<3I", size, self._folders.position[0], len(run[0].name) - 1) + run[0].name)
                unindexed = 0
            self._folders.write(listing := _listing(run))
            size, unindexed = size + len(listing), unindexed + len(run)
        links = 2 + children.folders
        # The size counts three bytes for . and .., which are not stored.
        body = struct.pack("<4I2HI", links, size + 3, block, parent, len(index), offset, _NONE_32)
        return self._add(name, _FOLDER, number, mode, body + b"".join(index))

    def _add(self, name: bytes, kind: int, number: int, mode: int, body: bytes) -> Listed:
        listed = Listed(name, kind, number, *self._inodes.position)
        form = kind if kind == _LINK else kind + _EXTENDED
        self._inodes.write(_INODE.pack(form, stat.S_IMODE(mode), 0, 0, 0, number) + body)
        self._count += 1
        return listed

    def finish(self, root: Listed, end_of_data: int, fragments: Sequence[tuple[int, int]] = ()) -> tuple[bytes, bytes]:
        """Return the superblock, which goes before the data, and the tables, which go after it."""
        tables = self._inodes.finish()
        folders_at = end_of_data + len(tables)
        tables += self._folders.finish()

        def append_indexed(rows: bytes) -> int:
            table, start = _Table(self._codec), end_of_data + len(tables)
            table.write(rows)
            tables.extend(table.finish())
            index_at = end_of_data + len(tables)
            tables.extend(b"".join(struct.pack("<Q", start + block) for block in table.block_starts))
            return index_at

        fragments_at = append_indexed(b"".join(struct.pack("<Q2I", start, size, 0) for start, size in fragments))
        ids_at = append_indexed(struct.pack("<I", 0))
        used, flags = end_of_data + len(tables), _NO_XATTRS | _PLAIN_TABLES * self._for_random_reads
        superblock = SUPERBLOCK.pack(
            *(b"hsqs", self._count, 0, BLOCK, len(fragments)),
            *(self._codec.squashfs_id, BLOCK.bit_length() - 1, flags, 1, 4, 0),
            *(root.block << 16 | root.offset, used, ids_at, _NONE_64, end_of_data, folders_at, fragments_at, _NONE_64),
        )
        tables += bytes(-used % 4096)  # a loop device holds only whole pages
        return superblock, bytes(tables)


def is_for_random_reads(start: bytes) -> bool:
    """Say whether a file that begins so has such tables of ours."""
    magic, _, time, _, _, _, _, flags, *_ = SUPERBLOCK.unpack_from(start.ljust(SUPERBLOCK.size))
    return (magic, time, flags) == (b"hsqs", 0, _NO_XATTRS | _PLAIN_TABLES)


def _runs(children: Children, most: int) -> Iterator[list[Listed]]:
    """Yield the entries that can share a header, because their inodes share a block and have numbers close by."""
    run: list[Listed] = []
    for child in children:
        if run and (child.block != run[0].block or len(run) == most or child.number - run[0].number > 0x7FFF):
            yield run
            run = []
        run.append(child)
    if run:
        yield run


def _listing(run: Sequence[Listed]) -> bytes:
    first = run[0].number
    entries = (_ENTRY.pack(each.offset, each.number - first, each.kind, len(each.name) - 1) + each.name for each in run)
    return struct.pack("<3I", len(run) - 1, run[0].block, first) + b"".join(entries)


def _size(node: Node) -> int:
    return 1 + sum(map(_size, node.children.values()))


def build_tables(tree: Tree) -> tuple[bytes, bytes]:
    """Return the superblock, which goes before the layers' data, and the tables, which go after it."""
    tables, numbers, ordered = Tables(tree.codec), count(2), in_order_of_data(tree.layers)
    *starts, end_of_data = layer_starts(ordered)
    start_of = {layer.file: start for layer, start in zip(ordered, starts, strict=True)}
    data_starts = [start_of[layer.file] for layer in tree.layers]
    first_fragments = list(accumulate((len(layer.fragments) for layer in tree.layers), initial=0))

    def add(node: Node, name: bytes, number: int, parent: int) -> Listed:
        entry = node.entry
        if node.is_folder:
            children = {os.fsencode(name): child for name, child in node.children.items()}
            numbered = [(name, next(numbers)) for name in sorted(children)]
            listed = Children(add(children[name], name, own, number) for name, own in numbered)
            return tables.add_folder(name, number, entry.mode, parent, listed)
        if stat.S_ISLNK(entry.mode):
            return tables.add_link(name, number, entry.mode, os.fsencode(entry.target))
        start = data_starts[node.layer] + entry.start if entry.blocks else 0
        fragment = first_fragments[node.layer] + entry.fragment if entry.fragment >= 0 else _NONE_32
        return tables.add_file(name, number, entry.mode, entry.size, start, entry.blocks, fragment, entry.offset)

    root = add(tree.root, b"", 1, _size(tree.root) + 1)
    bases = zip(tree.layers, data_starts, strict=True)
    fragments = [(base + start, size) for layer, base in bases for start, size in layer.fragments]
    return tables.finish(root, end_of_data, fragments)
