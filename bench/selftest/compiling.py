"""The checks that compile something at run time. Each has empty caches, so that no earlier success can stand in."""

from __future__ import annotations

import importlib.util
import os
import runpy
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator

from .. import facts
from .check import Check, Skipped, require_capability, require_close, require_torch

_TRITON_KERNEL = """
import triton
import triton.language as tl

@triton.jit
def double_and_add(first, second, result, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = places < count
    total = 2 * tl.load(first + places, mask=inside) + tl.load(second + places, mask=inside)
    tl.store(result + places, total, mask=inside)
"""
# These few headers compile much sooner than torch/extension.h, and need the same compiler, headers and libraries.
_EXTENSION = """
#include <Python.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>
%s
TORCH_LIBRARY(torchkiln_selftest, library) { library.def("square", &square); }
"""
_CPP = "at::Tensor square(const at::Tensor& x) { return x.mul(x); }"
_CUDA = """
__global__ void square_each(float* x) { x[threadIdx.x] *= x[threadIdx.x]; }
at::Tensor square(const at::Tensor& x) {
    at::Tensor result = x.clone();
    square_each<<<1, result.numel()>>>(result.data_ptr<float>());
    return result;
}
"""


@contextmanager
def _empty_caches() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=folder, TORCHINDUCTOR_COMPILE_THREADS="1")
        yield Path(folder)


def compile_a_function(torch: Any, device: str) -> None:
    require_torch(torch, 2, 0)
    require_capability(torch, device, 7)

    def function(x: Any) -> Any:
        return (x.sin() * 2).sum(dim=1)

    x = torch.rand(512, 512)  # large enough for OpenMP
    with _empty_caches():
        require_close(torch.compile(function)(x.to(device)), function(x.double()), 1e-3)


def triton_kernel(torch: Any, device: str) -> None:
    """Run a kernel, which on a CPU is done by Triton's interpreter."""
    on_gpu = device.startswith("cuda")
    require_torch(torch, 2, 0)
    require_capability(torch, device, 7)
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
        if not all(map(importlib.util.find_spec, ("triton", "numpy"))):
            raise Skipped("on a CPU it needs Triton and NumPy", "a GPU flavor brings Triton")
        triton, numpy = (facts.numbers(importlib.import_module(name).__version__) for name in ("triton", "numpy"))
        # With NumPy 2, the interpreters of Triton 3.0 and 3.1 store nothing.
        if triton < (3, 0) or (triton < (3, 2) and numpy >= (2,)):
            raise Skipped("this Triton runs only on a GPU here", "run the self-test in a GPU job")
    first, second, result = (torch.rand(1000, device=device) for _ in range(3))
    with _empty_caches() as folder:
        (folder / "kernel.py").write_text(_TRITON_KERNEL)  # Triton reads a kernel's source from its file
        runpy.run_path(str(folder / "kernel.py"))["double_and_add"][(4,)](first, second, result, 1000, BLOCK=256)
    require_close(result, 2 * first.cpu() + second.cpu(), 1e-6)


def _extension(torch: Any, device: str, name: str, code: str) -> None:
    from torch.utils.cpp_extension import load

    require_torch(torch, 1, 7)
    with _empty_caches() as folder:
        (folder / name).write_text(_EXTENSION % code)
        load("torchkiln_selftest", [str(folder / name)], build_directory=str(folder), is_python_module=False)
    x = torch.rand(256)
    require_close(torch.ops.torchkiln_selftest.square(x.to(device)), x * x, 1e-6)


def cpp_extension(torch: Any, device: str) -> None:
    _extension(torch, device, "square.cpp", _CPP)


def cuda_extension(torch: Any, device: str) -> None:
    if not (torch.version.cuda and shutil.which("nvcc")):
        raise Skipped("there is no nvcc", "to compile CUDA code at run time, set nvcc = true in torchkiln.toml")
    _extension(torch, device, "square.cu", _CUDA)


_SEE_THE_LOG = "TORCH_LOGS=+inductor shows what was run; until it is mended, train without torch.compile"
CHECKS = [
    Check("compile", "a function under torch.compile", compile_a_function, _SEE_THE_LOG),
    Check("triton", "a Triton kernel", triton_kernel, "remove any pin of triton from the spec, and build again"),
    Check("extension", "a C++ extension, compiled at run time", cpp_extension, "unset CC and CXX, and try again"),
    Check("cuda-extension", "a CUDA extension, compiled at run time", cuda_extension, needs_gpu=True),
]
