"""The remedy for a failed check, by what the failure says. The first pattern that matches wins."""

from __future__ import annotations

import re

from .. import facts

_COMPILER = (
    r"InvalidCxxCompiler|No working C\+\+ compiler|Failed to find C compiler|[Nn]inja is required|'which', '[cg]\+\+'"
)
# Each row has a pattern, the remedy in an image of ours, and that under any other Python if it differs.
_KNOWN = (
    (r"it hung for", "give a longer --timeout if the file system is slow; otherwise try another node", ""),
    (r"No module named '?triton|working triton", "torchkiln lock --upgrade, and build again", "pip install triton"),
    (_COMPILER, "set compiler = true in torchkiln.toml, and build again", "install g++ and ninja"),
    (r"No module named '?setuptools", "torchkiln add setuptools", "pip install setuptools"),
    (r"(Python|crypt)\.h", "build the image again with this torchkiln", "install Python's and libxcrypt's headers"),
    (r"libcuda\.so|-lcuda\b", "start the image with --nv, or through torchkiln", "put the driver on LD_LIBRARY_PATH"),
    (r"is not supported on Python|Python 3\.\d+\+? not yet", "pin an older Python or a newer torch", ""),
    (r"no kernel image|invalid device function", "it has no code for this GPU: torchkiln build --gpu-arch ARCH", ""),
    (
        r"shared memory|[Bb]us error|/torch_\w+>",
        "/dev/shm is too small: leave out --contain, or ask for more --mem",
        "",
    ),
    (r"No space left|Read-only file system|Disk quota", "set TMPDIR to a folder that can be written", ""),
    (r"out of memory|too much memory", "another program may hold the device; ask for more --mem, or another node", ""),
    (r"Numpy is not available|_ARRAY_API", "torchkiln add 'numpy<2'", "pip install 'numpy<2'"),
)


def remedy_for(reason: str, otherwise: str) -> str:
    for pattern, in_an_image, elsewhere in _KNOWN:
        if re.search(pattern, reason):
            return in_an_image if facts.manifest() else elsewhere or in_an_image
    return otherwise
