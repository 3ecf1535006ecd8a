"""/etc/ld.so.cache, from the libraries' names. ldconfig would need the files, which are never all unpacked."""

import re
import struct
from collections.abc import Callable, Iterable

from torchkiln.platforms import Platform

FOLDERS = ("opt/env/lib", "usr/lib", "usr/lib64")
"""These are the folders of etc/ld.so.conf, and then glibc's own. The first that has a library wins."""
CACHE_FILE = "etc/ld.so.cache"

_LIBRARY = re.compile(r"(lib|ld-)[ -~]*\.so(\.[ -~]+)?(?<!\.py)")
_LITTLE_ENDIAN = 2
# magic, entries, size of the strings, byte order, where extensions are
_HEADER = struct.Struct("<20s2IB3xI12x")
# flags, name, path, kernel version, hardware
_ENTRY = struct.Struct("<i3IQ")


def linker_cache(names_in: Callable[[str], Iterable[str]], platform: Platform) -> bytes:
    paths = {
        name: f"/{folder}/{name}" for folder in FOLDERS[::-1] for name in names_in(folder) if _LIBRARY.fullmatch(name)
    }
    entries, strings = b"", b""
    start = _HEADER.size + _ENTRY.size * len(paths)
    for name in sorted(sorted(paths), key=_order, reverse=True):
        path = paths[name].encode()
        at = start + len(strings)
        entries += _ENTRY.pack(platform.linker_cache_flags, at + len(path) - len(name), at, 0, 0)
        strings += path + b"\0"
    return _HEADER.pack(b"glibc-ld.so.cache1.1", len(paths), len(strings), _LITTLE_ENDIAN, 0) + entries + strings


def _order(name: str) -> list[tuple[bool, int]]:
    """The loader searches by halves, comparing runs of digits as numbers and ranking them above other characters."""
    return [(part.isdigit(), int(part) if part.isdigit() else ord(part)) for part in re.findall("[0-9]+|.", name)]
