"""Reading which GPUs a library holds code for, from the containers that nvcc and hipcc put into it."""

import mmap
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from torchkiln.catalog.gpu_architectures import in_order

_MAGIC = struct.pack("<I", 0xBA55ED50)
# the size of this header; the size of its entries
_CONTAINER = struct.Struct("<6xHQ")
# the kind; the size of this header; the size of the code; the architecture; flags
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")
_KINDS = {1: "compute", 2: "sm"}
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}
_LIBRARY = re.compile(r".+\.so(\.\d+)*")


def gpu_code_under(folder: Path) -> tuple[str, ...]:
    libraries = (path for path in folder.rglob("*.so*") if _LIBRARY.fullmatch(path.name) and not path.is_symlink())
    return in_order(name for path in libraries if path.is_file() for name in _gpu_code(path))


def _gpu_code(library: Path) -> Iterator[str]:
    with suppress(ELFError, ValueError, struct.error), library.open("rb") as file:
        sections = [each for each in ELFFile(file).iter_sections() if each.name in (".nv_fatbin", ".hip_fatbin")]
        for section in sections:
            start, end = section["sh_offset"], section["sh_offset"] + section["sh_size"]
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield from _cuda_code(data, start, end) if section.name == ".nv_fatbin" else _hip_code(data, start, end)


def _cuda_code(data: mmap.mmap, position: int, end: int) -> Iterator[str]:
    while (position := data.find(_MAGIC, position, end)) >= 0:
        header, size = _CONTAINER.unpack_from(data, position)
        entry, position = position + header, position + max(header + size, len(_MAGIC))
        while entry < min(position, end):
            kind, header, size, number, flags = _ENTRY.unpack_from(data, entry)
            if kind in _KINDS:
                yield f"{_KINDS[kind]}_{number}" + "".join(suffix for bit, suffix in _SUFFIXES.items() if flags & bit)
            entry += max(header + size, _ENTRY.size)


def _hip_code(data: mmap.mmap, start: int, end: int) -> list[str]:
    """Find the AMD GPUs that a bundle has code for. A compressed bundle does not name them."""
    return [name.decode() for name in re.compile(rb"amdgcn-amd-amdhsa--(gfx[0-9a-f]+)").findall(data, start, end)]
