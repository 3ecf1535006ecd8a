"""Finding the programs and libraries that a kernel with large pages cannot load. Grace systems have 64 KiB ones."""

import stat
import struct
from collections.abc import Iterator

from torchkiln.catalog.platforms import DEFAULT_PLATFORM, Platform
from torchkiln.image.formats.squashfs.tree import Tree
from torchkiln.system.text import brief

# pyelftools would want the whole file, which is never unpacked.
# where the table of segments is; how many it has
_HEADER = struct.Struct("<32xQ16xH")
# the kind; the place in the file; the address; the alignment
_SEGMENT = struct.Struct("<I4x2Q24xQ")
_LOAD = 1


def page_size_cautions(tree: Tree, platform: Platform) -> Iterator[str]:
    if platform.page_size == DEFAULT_PLATFORM.page_size:
        return
    unfit: dict[str, list[str]] = {}
    for file in tree.files():
        may_be_elf = file.size and (file.mode & stat.S_IXUSR or ".so" in file.path)
        if may_be_elf and not fits_pages(next(iter(file.chunks())), platform):
            unfit.setdefault(file.layer.removeprefix("pip:"), []).append(file.path.rpartition("/")[2])
    for package, names in unfit.items():
        yield (
            f"{package} is linked for small pages, so {brief(names, 3)} may not load where pages are "
            f"{platform.page_size >> 10} KiB (`getconf PAGE_SIZE` tells); try another version of it"
        )


def fits_pages(start: bytes, platform: Platform) -> bool:
    """Judge a file by its first block. What is not an ELF file of this platform is never loaded, and so fits."""
    if start[:5] != b"\x7fELF\x02" or int.from_bytes(start[18:20], "little") != platform.elf_machine:
        return True
    table, count = _HEADER.unpack_from(start.ljust(_HEADER.size, b"\0"))
    rows = start[table : table + count * _SEGMENT.size]
    segments = _SEGMENT.iter_unpack(rows[: len(rows) - len(rows) % _SEGMENT.size])
    return all(
        alignment >= platform.page_size and (address - offset) % platform.page_size == 0
        for kind, offset, address, alignment in segments
        if kind == _LOAD
    )
