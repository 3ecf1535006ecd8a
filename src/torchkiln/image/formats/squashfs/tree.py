"""The folder tree that several layers make together. Pure functions."""

import stat
from collections.abc import Sequence
from dataclasses import dataclass, field

from torchkiln.image.formats.squashfs.layer import Entry, Layer

_MOST_LINKS = 40


@dataclass(slots=True)
class Node:
    entry: Entry
    layer: int = 0
    children: dict[str, "Node"] = field(default_factory=dict)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.entry.mode)


def merge(layers: Sequence[Layer]) -> Node:
    """As if they were unpacked over each other: a later file wins, and a link to a folder is followed."""
    root = Node(Entry("", stat.S_IFDIR | 0o755))
    for number, layer in enumerate(layers):
        folders = {"": root}
        for entry in layer.entries:
            within, _, name = entry.path.rpartition("/")
            siblings, node = folders[within].children, Node(entry, number)
            old = siblings.get(name)
            if node.is_folder:
                if not (old and (existing := old if old.is_folder else find_folder(root, entry.path))):
                    existing = siblings[name] = node
                folders[entry.path] = existing
            elif not (old and old.is_folder):  # another package's files are in there
                siblings[name] = node
    return root


def find_folder(root: Node, path: str) -> Node | None:
    trail, waiting, links = [root], path.split("/")[::-1], 0
    while waiting:
        name = waiting.pop()
        if name in ("", ".", ".."):
            trail = trail[: -1 if name == ".." else None] or [root]
        elif (node := trail[-1].children.get(name)) and node.is_folder:
            trail.append(node)
        elif node and node.entry.target and (links := links + 1) < _MOST_LINKS:
            trail = [root] if node.entry.target.startswith("/") else trail
            waiting += node.entry.target.split("/")[::-1]
        else:
            return None
    return trail[-1]
