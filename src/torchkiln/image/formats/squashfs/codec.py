"""The toolchain's compression libraries. They are pinned, so they give the same bytes on every host."""

import ctypes
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from torchkiln.system.errors import ToolFailed, Unavailable

BLOCK = 1 << 17
"""This is mksquashfs's default. A larger one would make each small read of `import torch` slower."""

_DEFLATE_LEVEL, _ZSTD_LEVEL = 1, 3
_STATE_AND_BUFFERS = (c_void_p, c_char_p, c_size_t, c_char_p, c_size_t)


class Codec:
    """Compresses and decompresses blocks. Its methods may be called from any thread, and run outside the GIL."""

    def __init__(self, libraries: Path, name: str) -> None:
        self.name = name
        self.identity = libraries.parent.name
        """The toolchain's folder is named after the lock of these libraries."""
        self._own = threading.local()
        deflate = _load(libraries / "libdeflate.so.0")
        self._crc = _function(deflate.libdeflate_crc32, c_uint32, c_uint32, c_char_p, c_size_t)
        allocate = _function(deflate.libdeflate_alloc_compressor, c_void_p, c_int)
        self._deflater: Callable[[], int] = lambda: allocate(_DEFLATE_LEVEL)
        self._gzip = _function(deflate.libdeflate_gzip_compress, c_size_t, *_STATE_AND_BUFFERS)
        self._compressor: Callable[[], int]
        self._compress: Callable[[int, bytes, Any], int]
        if name == "gzip":
            run = _function(deflate.libdeflate_zlib_compress, c_size_t, *_STATE_AND_BUFFERS)
            self._compressor = self._deflater
            self._compress = lambda state, data, out: run(state, data, len(data), out, len(out))
            self._decompressor = _function(deflate.libdeflate_alloc_decompressor, c_void_p)
            self._inflate = _function(deflate.libdeflate_zlib_decompress, c_int, *_STATE_AND_BUFFERS, c_void_p)
        else:
            zstd = _load(libraries / "libzstd.so.1")
            run = _function(zstd.ZSTD_compressCCtx, c_size_t, *_STATE_AND_BUFFERS, c_int)
            self._compressor = _function(zstd.ZSTD_createCCtx, c_void_p)
            self._compress = lambda state, data, out: run(state, out, len(out), data, len(data), _ZSTD_LEVEL)
            self._decompressor = _function(zstd.ZSTD_createDCtx, c_void_p)
            self._inflate = _function(zstd.ZSTD_decompressDCtx, c_size_t, *_STATE_AND_BUFFERS)

    @property
    def squashfs_id(self) -> int:
        return {"gzip": 1, "zstd": 6}[self.name]

    def compress(self, data: bytes) -> bytes | None:
        """Return a block in compressed form, or None if that would not make it smaller."""
        own = self._thread_state()
        size = self._compress(own.compressor, data, own.buffer)
        # A failure is 0 in libdeflate, and a huge number in zstd.
        return ctypes.string_at(own.buffer, size) if 0 < size < len(data) else None

    def gzip_member(self, data: bytes) -> bytes:
        """Return up to a block as a gzip file. Several of them, end to end, are a gzip file too."""
        own = self._thread_state()
        return ctypes.string_at(own.buffer, self._gzip(own.deflater, data, len(data), own.buffer, len(own.buffer)))

    def decompress(self, data: bytes) -> bytes:
        own, size = self._thread_state(), c_size_t()
        if self.name == "gzip":
            self._inflate(own.decompressor, data, len(data), own.buffer, BLOCK, ctypes.byref(size))
        else:
            size.value = self._inflate(own.decompressor, own.buffer, BLOCK, data, len(data))
        if not 0 < size.value <= BLOCK:
            raise ToolFailed("a packed package changed during the build", "build again")
        return ctypes.string_at(own.buffer, size.value)

    def _thread_state(self) -> threading.local:
        own = self._own
        if not hasattr(own, "buffer"):
            own.compressor, own.decompressor = self._compressor(), self._decompressor()
            own.deflater = own.compressor if self.name == "gzip" else self._deflater()
            own.buffer = ctypes.create_string_buffer(2 * BLOCK)
        return own

    def checksum(self, data: bytes, so_far: int = 0) -> int:
        return int(self._crc(so_far, data, len(data)))


def _load(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        hint = f"delete {library.parents[1]} if it is damaged; the cache's disk must allow running programs"
        raise Unavailable(f"cannot load the toolchain's {library.name}", hint, str(error)) from error


def _function(function: Any, result: type, *arguments: type) -> Any:
    function.restype, function.argtypes = result, arguments
    return function
