"""Which parts of an image stay uncompressed, because every `import torch` reads them.

Decompressing takes more than half of that import. These parts are half of what it decompresses, and add a twentieth to
a CUDA image. The choice follows from a file's name and content alone, so it is the same on every machine.
"""

import re
from contextlib import suppress
from pathlib import Path

_READ_BY_THE_LOADER = (".gnu.hash", ".dynsym", ".dynstr", ".rela.dyn", ".rela.plt", ".plt", ".data.rel.ro", ".rodata")
# The initializers of these libraries run at once. In the first group they are spread all over the code.
_SECTIONS = {
    r"libtorch_(cuda|hip|python)\.so|libnvJitLink\.so[.\d]*": (*_READ_BY_THE_LOADER, ".text"),
    r"libtorch_cpu\.so|libcublasLt\.so[.\d]*": _READ_BY_THE_LOADER,
}
_LARGEST_SECTION = 80 << 20


def is_startup_bytecode(path: str) -> bool:
    return path.endswith(".pyc") and "/site-packages/torch/" in path


def startup_ranges(library: Path) -> list[range]:
    """Return the ranges of bytes in a large file."""
    names = next((names for pattern, names in _SECTIONS.items() if re.fullmatch(pattern, library.name)), ())
    if names:
        from elftools.common.exceptions import ELFError  # slow to import
        from elftools.elf.elffile import ELFFile

        with suppress(ELFError), library.open("rb") as file:
            sections = (each for each in ELFFile(file).iter_sections() if each.name in names)
            spans = (range(each["sh_offset"], each["sh_offset"] + each["sh_size"]) for each in sections)
            return [span for span in spans if len(span) <= _LARGEST_SECTION]
    return []
