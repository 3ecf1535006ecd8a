"""Which parts of an image stay uncompressed, because every `import torch` reads them.

Decompressing would take half of that import. These parts add a twentieth to a CUDA image, and were chosen for the most
reads that they spare per byte. The choice follows from a file's name and content, so it is the same on every machine.
"""

import re
from contextlib import suppress
from enum import Enum
from pathlib import Path

_READ_BY_THE_LOADER = (".gnu.hash", ".dynsym", ".dynstr", ".rela.dyn", ".rela.plt", ".plt", ".data.rel.ro")
# The initializers of these files run at once, and read all over their code, their constants or both.
_SECTIONS = {
    r"lib(torch_(cuda|hip|python)|c10|nvJitLink|cupti)\.so[.\d]*|python3[.\d]*": (".text", ".rodata"),
    r"lib(cusparse|cusparseLt(-\w+)?|c|stdc\+\+)\.so[.\d]*": (".text",),
    r"lib(torch_cpu|cublasLt)\.so[.\d]*": (".rodata",),
}
_LARGEST_SECTION = 80 << 20
# These are the top of the standard library, and torch without the large parts that it imports only on demand.
_STARTUP_BYTECODE = re.compile(
    r"/python3[.\d]*/__pycache__/|/site-packages/torch/(?!_dynamo|_inductor|onnx|testing/_internal)"
)


class Kind(Enum):
    """Small files share blocks only within their kind. An import reads bytecode, and none of the sources beside it."""

    STARTUP_BYTECODE, BYTECODE, OTHER = range(3)


def kind_of(path: str) -> Kind:
    if not path.endswith(".pyc"):
        return Kind.OTHER
    return Kind.STARTUP_BYTECODE if _STARTUP_BYTECODE.search(path) else Kind.BYTECODE


def startup_ranges(library: Path) -> list[range]:
    """Return the ranges of bytes in a large file."""
    names = next((names for pattern, names in _SECTIONS.items() if re.fullmatch(pattern, library.name)), ())
    if names:
        from elftools.common.exceptions import ELFError  # slow to import
        from elftools.elf.elffile import ELFFile

        with suppress(ELFError), library.open("rb") as file:
            sections = (each for each in ELFFile(file).iter_sections() if each.name in _READ_BY_THE_LOADER + names)
            spans = (range(each["sh_offset"], each["sh_offset"] + each["sh_size"]) for each in sections)
            return [span for span in spans if len(span) <= _LARGEST_SECTION]
    return []
