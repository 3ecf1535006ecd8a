"""The files that several layers make together. Every clash between two packages is settled here."""

import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

from torchkiln.image.formats.file import File
from torchkiln.image.formats.squashfs.codec import Codec
from torchkiln.image.formats.squashfs.layer import STORED, Entry, Layer

_MOST_LINKS = 40


@dataclass(slots=True)
class Node:
    entry: Entry
    layer: int = 0
    children: dict[str, "Node"] = field(default_factory=dict)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.entry.mode)


class Tree:
    """Layers, lowest first, laid over each other: a later file wins, and a link to a folder is followed."""

    def __init__(self, layers: Mapping[str, Layer], codec: Codec) -> None:
        self.codec = codec
        self.names: list[str] = []
        self.layers: list[Layer] = []
        self.root = Node(Entry("", stat.S_IFDIR | 0o755))
        self._fragment = lru_cache(64)(self._read_fragment)
        for name, layer in layers.items():
            self.add(name, layer)

    def files(self, folder: str = "") -> Iterator[File]:
        """Yield everything under a folder, parents first."""
        if node := self._find(folder):
            yield from self._walk(node, folder and f"{folder}/")

    def names_in(self, folder: str) -> list[str]:
        node = self._find(folder)
        return sorted(node.children) if node else []

    def exists(self, path: str) -> bool:
        return self._find(path) is not None

    def read(self, path: str) -> bytes:
        """Return a file's content, following links inside the image. A missing file is empty."""
        node = self._find(path)
        return b"".join(self._chunks(node)) if node else b""

    def read_start(self, path: str) -> bytes:
        """Return a file's first block."""
        node = self._find(path)
        return next(self._chunks(node), b"") if node else b""

    def add(self, layer_name: str, layer: Layer) -> None:
        folders, number = {"": self.root}, len(self.layers)
        self.names.append(layer_name)
        self.layers.append(layer)
        for entry in layer.entries:
            within, _, name = entry.path.rpartition("/")
            siblings, node = folders[within].children, Node(entry, number)
            old = siblings.get(name)
            if node.is_folder:
                existing = old and (old if old.is_folder else self._find(entry.path))
                if not (existing and existing.is_folder):
                    existing = siblings[name] = node
                folders[entry.path] = existing
            elif not (old and old.is_folder):  # another package's files are in there
                siblings[name] = node

    def _find(self, path: str) -> Node | None:
        trail, waiting, links = [self.root], path.split("/")[::-1], 0
        while waiting:
            name = waiting.pop()
            if name in ("", ".", ".."):
                trail = trail[: -1 if name == ".." else None] or [self.root]
            elif not (node := trail[-1].children.get(name)) or links > _MOST_LINKS:
                return None
            elif node.entry.target:
                trail = [self.root] if node.entry.target.startswith("/") else trail
                waiting += node.entry.target.split("/")[::-1]
                links += 1
            else:
                trail.append(node)
        return trail[-1]

    def _walk(self, folder: Node, within: str) -> Iterator[File]:
        for name, node in sorted(folder.children.items()):
            entry, chunks = node.entry, partial(self._chunks, node)
            yield File(within + name, entry.mode, entry.size, entry.target, chunks, self.names[node.layer])
            yield from self._walk(node, f"{within}{name}/")

    def _chunks(self, node: Node) -> Iterator[bytes]:
        entry = node.entry
        if entry.fragment >= 0:
            yield self._fragment(node.layer, entry.fragment)[entry.offset : entry.offset + entry.size]
        elif entry.blocks:
            yield from self._read_blocks(node.layer, entry.start, entry.blocks)

    def _read_fragment(self, layer: int, number: int) -> bytes:
        start, size = self.layers[layer].fragments[number]
        return b"".join(self._read_blocks(layer, start, [size]))

    def _read_blocks(self, layer: int, start: int, sizes: Sequence[int]) -> Iterator[bytes]:
        with self.layers[layer].file.open("rb") as stream:
            stream.seek(start)
            for size in sizes:
                block = stream.read(size & ~STORED)
                yield block if size & STORED else self.codec.decompress(block)
