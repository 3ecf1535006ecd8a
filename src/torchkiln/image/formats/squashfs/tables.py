"""The superblock and the tables of squashfs 4.0, with every time and owner 0. Pure functions."""

import os
import stat
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, count, groupby
from typing import NamedTuple

from torchkiln.image.formats.squashfs.codec import BLOCK, Codec
from torchkiln.image.formats.squashfs.layer import Layer
from torchkiln.image.formats.squashfs.tree import Node, Tree

# magic, inodes, time, block size, fragments; compressor, log of the block size, flags, ids, version;
# root inode, bytes used, and where the id, xattr, inode, directory, fragment and export tables are
SUPERBLOCK = struct.Struct("<4s4I6H8Q")

# type, permissions, owner, group, time, number
_INODE = struct.Struct("<4H2I")
_FOLDER, _FILE, _LINK = 1, 2, 3
# Only the extended forms have room for a large folder, or for a file beyond 4 GiB.
_EXTENDED = 7
_NO_XATTRS = 0x200
_NONE_32, _NONE_64 = 2**32 - 1, 2**64 - 1
_METADATA_BLOCK, _UNCOMPRESSED = 8192, 0x8000
_MOST_IN_A_RUN = 256
ALIGNMENT = 4096
"""A file system can share a layer's bytes with the cache only if they start at one of its own blocks."""


def layer_starts(layers: Sequence[Layer]) -> list[int]:
    """Return where each layer's data goes, and last where the tables do."""
    return list(accumulate((layer.data_size + -layer.data_size % ALIGNMENT for layer in layers), initial=ALIGNMENT))


class _Table:
    """Metadata, which is compressed in blocks of 8 KiB."""

    def __init__(self, codec: Codec) -> None:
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

    def finish(self) -> bytes:
        if self._open:
            self._pack()
        return bytes(self._packed)

    def _pack(self) -> None:
        block = bytes(self._open[:_METADATA_BLOCK])
        del self._open[:_METADATA_BLOCK]
        small = self._codec.compress(block)
        self.block_starts.append(len(self._packed))
        self._packed += struct.pack("<H", len(small) if small else len(block) | _UNCOMPRESSED) + (small or block)


class _Listed(NamedTuple):
    name: bytes
    kind: int
    number: int
    block: int
    offset: int


class _Writer:
    def __init__(self, layers: Sequence[Layer], codec: Codec) -> None:
        self.data_starts = layer_starts(layers)
        self.first_fragments = list(accumulate((len(layer.fragments) for layer in layers), initial=0))
        self.inodes, self.folders = _Table(codec), _Table(codec)
        self.numbers = count(2)

    def write(self, node: Node, name: bytes, number: int, parent: int) -> _Listed:
        """Write a node's inode. A folder's comes after those of its children, since it points at them."""
        entry = node.entry
        if node.is_folder:
            kind, body = _FOLDER, self._folder(node, number, parent)
        elif stat.S_ISLNK(entry.mode):
            target = os.fsencode(entry.target)
            kind, body = _LINK, struct.pack("<2I", 1, len(target)) + target
        else:
            start = self.data_starts[node.layer] + entry.start if entry.blocks else 0
            fragment = self.first_fragments[node.layer] + entry.fragment if entry.fragment >= 0 else _NONE_32
            fields = (start, entry.size, 0, 1, fragment, entry.offset, _NONE_32, *entry.blocks)
            kind, body = _FILE, struct.pack(f"<3Q{4 + len(entry.blocks)}I", *fields)
        listed = _Listed(name, kind, number, *self.inodes.position)
        form = kind if kind == _LINK else kind + _EXTENDED
        self.inodes.write(_INODE.pack(form, stat.S_IMODE(entry.mode), 0, 0, 0, number) + body)
        return listed

    def _folder(self, node: Node, number: int, parent: int) -> bytes:
        children = {os.fsencode(name): child for name, child in node.children.items()}
        numbered = [(name, next(self.numbers)) for name in sorted(children)]
        listing = b"".join(_runs([self.write(children[name], name, own, number) for name, own in numbered]))
        block, offset = self.folders.position
        self.folders.write(listing)
        links = 2 + sum(child.is_folder for child in children.values())
        # The size counts three bytes for . and .., which are not stored.
        return struct.pack("<4I2HI", links, len(listing) + 3, block, parent, 0, offset, _NONE_32)


def _runs(children: list[_Listed]) -> Iterator[bytes]:
    """Yield a folder's listing, in which entries share a header for as long as their inodes share a block."""
    for block, group in groupby(children, lambda child: child.block):
        together = list(group)
        for first in range(0, len(together), _MOST_IN_A_RUN):
            run = together[first : first + _MOST_IN_A_RUN]
            yield struct.pack("<3I", len(run) - 1, block, run[0].number)
            for each in run:
                yield struct.pack("<HhHH", each.offset, each.number - run[0].number, each.kind, len(each.name) - 1)
                yield each.name


def _size(node: Node) -> int:
    return 1 + sum(map(_size, node.children.values()))


def build_tables(tree: Tree) -> tuple[bytes, bytes]:
    """Return the superblock, which goes before the layers' data, and the tables, which go after it."""
    layers, codec = tree.layers, tree.codec
    writer, inodes = _Writer(layers, codec), _size(tree.root)
    root = writer.write(tree.root, b"", 1, inodes + 1)
    fragments = [
        struct.pack("<Q2I", base + start, size, 0)
        for layer, base in zip(layers, writer.data_starts, strict=False)
        for start, size in layer.fragments
    ]
    end_of_data = writer.data_starts[-1]
    tables = bytearray(writer.inodes.finish())
    folders_at = end_of_data + len(tables)
    tables += writer.folders.finish()

    def append_indexed(rows: bytes) -> int:
        table, start = _Table(codec), end_of_data + len(tables)
        table.write(rows)
        tables.extend(table.finish())
        index_at = end_of_data + len(tables)
        tables.extend(b"".join(struct.pack("<Q", start + block) for block in table.block_starts))
        return index_at

    fragments_at = append_indexed(b"".join(fragments))
    ids_at = append_indexed(struct.pack("<I", 0))
    used = end_of_data + len(tables)
    superblock = SUPERBLOCK.pack(
        *(b"hsqs", inodes, 0, BLOCK, len(fragments)),
        *(codec.squashfs_id, BLOCK.bit_length() - 1, _NO_XATTRS, 1, 4, 0),
        *(root.block << 16 | root.offset, used, ids_at, _NONE_64, end_of_data, folders_at, fragments_at, _NONE_64),
    )
    return superblock, bytes(tables) + bytes(-used % 4096)  # a loop device holds only whole pages
