"""/etc/ld.so.cache, from the libraries' names. ldconfig would need the files, which are never all unpacked."""

import fnmatch
import posixpath
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

from torchkiln.catalog.platforms import Platform
from torchkiln.image.formats.squashfs.tree import Tree

FOLDERS = ("opt/env/lib", "usr/lib", "usr/lib64")
"""These are the folders of etc/ld.so.conf, and then glibc's own. The first that has a library wins."""
CACHE_FILE = "etc/ld.so.cache"

_LIBRARY = re.compile(r"(lib|ld-)[ -~]*\.so(\.[ -~]+)?(?<!\.py)")
_LITTLE_ENDIAN, _DEEPEST_INCLUDE = 2, 5
# magic, entries, size of the strings, byte order, where extensions are
_HEADER = struct.Struct("<20s2IB3xI12x")
# flags, name, path, kernel version, hardware
_ENTRY = struct.Struct("<i3IQ")


def linker_cache(
    names_in: Callable[[str], Iterable[str]], platform: Platform, folders: Sequence[str] = FOLDERS
) -> bytes:
    paths = {
        name: f"/{folder}/{name}" for folder in folders[::-1] for name in names_in(folder) if _LIBRARY.fullmatch(name)
    }
    entries, strings = b"", b""
    start = _HEADER.size + _ENTRY.size * len(paths)
    for name in sorted(sorted(paths), key=_order, reverse=True):
        path = paths[name].encode()
        at = start + len(strings)
        entries += _ENTRY.pack(platform.linker_cache_flags, at + len(path) - len(name), at, 0, 0)
        strings += path + b"\0"
    return _HEADER.pack(b"glibc-ld.so.cache1.1", len(paths), len(strings), _LITTLE_ENDIAN, 0) + entries + strings


def linker_cache_on_base(tree: Tree, platform: Platform) -> bytes:
    """Return a linker cache with the base's libraries first, so that its programs load what they did before."""
    triplet = platform.library_triplet
    usual = [f"lib/{triplet}", f"usr/lib/{triplet}", "lib64", "usr/lib64", "lib", "usr/lib"]

    def loadable(folder: str) -> Iterator[str]:
        for name in filter(_LIBRARY.fullmatch, tree.names_in(folder)):
            # A base may also hold 32-bit libraries, and linker scripts, under the same names.
            start = tree.read_start(f"{folder}/{name}")
            if start[:5] == b"\x7fELF\x02" and int.from_bytes(start[18:20], "little") == platform.elf_machine:
                yield name

    return linker_cache(loadable, platform, [*_configured(tree, "etc/ld.so.conf"), *usual, FOLDERS[0]])


def _configured(tree: Tree, path: str, depth: int = 0) -> Iterator[str]:
    """Yield the folders that a file like ld.so.conf lists, following its `include` lines."""
    for line in tree.read(path).decode(errors="replace").splitlines():
        first, *rest = line.partition("#")[0].split() or [""]
        if first.startswith("/"):
            yield first.strip("/")
        for pattern in rest if first == "include" and depth < _DEEPEST_INCLUDE else ():
            folder, names = posixpath.split(posixpath.join(posixpath.dirname(path), pattern))
            for name in fnmatch.filter(tree.names_in(folder), names):
                yield from _configured(tree, f"{folder}/{name}", depth + 1)


def _order(name: str) -> list[tuple[bool, int]]:
    """Return the loader's sort key, in which runs of digits are numbers and rank above other characters."""
    return [(part.isdigit(), int(part) if part.isdigit() else ord(part)) for part in re.findall("[0-9]+|.", name)]
