"""What this Python has around it: packages, libraries, a compiler, disks. torch is not imported."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import network
from .facts import listing, numbers, read

BOUND_LIBRARIES = Path("/.singularity.d/libs")
GPU_LIBRARY = re.compile(
    r"lib(cudart|cublas|cublasLt|cudnn\w*|cufft|curand|cusolver|cusparse|nccl|nvJitLink|nvrtc"
    r"|amdhip64|hsa-runtime64|rocblas|MIOpen|rccl|amd_comgr)\.so"
)
_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def gather() -> dict[str, Any]:
    own = [Path(folder) for folder in site.getsitepackages()] if hasattr(site, "getsitepackages") else []
    search_path = [Path(folder) for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder]
    return {
        "prefixes": [str(folder.resolve()) for folder in (Path(sys.prefix), *own)],
        "packages": packages(),
        "shadows": _shadows(own),
        "own_libraries": _gpu_libraries(
            [Path(sys.prefix, "lib"), *(p for o in own for g in ("torch/lib", "nvidia/*/lib") for p in listing(o, g))]
        ),
        "searched_libraries": _gpu_libraries(search_path),
        "driver_bound": bool(listing(BOUND_LIBRARIES, "libcuda.so*")),
        "glibc": _glibc(),
        "bound_needs": {path.name: need for path in listing(BOUND_LIBRARIES) for need in _glibc_needed(path)},
        "compiler": _compiler_failure(),
        "caches": _caches(),
        "tmpdir": tempfile.gettempdir(),
        "extension_locks": _extension_locks(),
        "dangling": [name for name in _CERTIFICATES if not os.path.exists(os.environ.get(name) or "/")],  # noqa: PTH110
        **network.gather(),
    }


def loaded_gpu_libraries() -> list[str]:
    paths = set(re.findall(r" (/.*)$", read(Path("/proc/self/maps")), re.MULTILINE))
    return sorted(path for path in paths if GPU_LIBRARY.match(Path(path).name))


def packages() -> dict[str, str]:
    """Return each package's version from its folder's name, since Python 3.7 has no importlib.metadata."""
    found = {}
    for folder in reversed(sys.path):
        for info in listing(Path(folder), "*-*.*-info"):
            name, version = info.stem.split("-")[:2]
            found[re.sub(r"[_.]+", "-", name).lower()] = version
    return dict(sorted(found.items()))


def _shadows(own: list[Path]) -> dict[str, dict[str, str]]:
    """Return the environment's modules that are found somewhere else first."""
    outside = [("PYTHONPATH", folder) for folder in os.environ.get("PYTHONPATH", "").split(":") if folder]
    if site.ENABLE_USER_SITE and site.USER_SITE:
        outside.append(("user site", site.USER_SITE))
    ours = set().union(*map(_modules, own))
    return {
        module: {"through": through, "folder": folder}
        for through, folder in reversed(outside)
        if Path(folder).resolve() not in [each.resolve() for each in own]
        for module in sorted(_modules(Path(folder)) & ours)
    }


def _modules(folder: Path) -> set[str]:
    names = {path.parent.name for path in listing(folder, "*/__init__.py")} | {p.stem for p in listing(folder, "*.py")}
    return names - {"setup", "test", "tests", "examples", "sitecustomize"}


def _gpu_libraries(folders: list[Path]) -> list[str]:
    return [str(path) for folder in folders for path in listing(folder, "lib*.so*") if GPU_LIBRARY.match(path.name)]


def _glibc() -> str | None:
    with suppress(ValueError, OSError):
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2] or None
    return None


def _glibc_needed(library: Path) -> list[str]:
    """Return the newest glibc version that a library names, if any. The names are near the start of the file."""
    with suppress(OSError), library.open("rb") as file:
        versions = [name.decode() for name in re.findall(rb"GLIBC_(2\.\d+)", file.read(1 << 20))]
        return sorted(versions, key=numbers)[-1:]
    return []


def _compiler_failure() -> str | None:
    compiler = os.environ.get("CXX") or shutil.which("g++") or shutil.which("clang++")
    if not compiler:
        return "there is no g++ on PATH"
    try:
        with tempfile.TemporaryDirectory() as folder:
            argv = [*shlex.split(compiler), "-x", "c++", "-shared", "-fPIC", "-o", f"{folder}/trial.so", "-"]
            done = subprocess.run(argv, input=b"#include <cstdio>\n", capture_output=True, timeout=60, check=False)
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return f"{compiler} cannot be run: {error}"
    said = done.stderr.decode(errors="replace").strip().partition("\n")[0]
    return f"{compiler} cannot compile: {said}" if done.returncode else None


def _caches() -> dict[str, dict[str, str]]:
    """Return where each kernel cache is, by the variable that moves it."""
    home = os.environ.get("HOME", "/")
    defaults = {
        "TRITON_CACHE_DIR": f"{home}/.triton",
        "TORCHINDUCTOR_CACHE_DIR": tempfile.gettempdir(),
        "MIOPEN_USER_DB_PATH": f"{home}/.config/miopen",
        "MIOPEN_CUSTOM_CACHE_DIR": f"{home}/.cache/miopen",
    }
    mounts = read(Path("/proc/mounts"))
    paths = {name: os.environ.get(name) or default for name, default in defaults.items()}
    return {name: {"path": path, "disk": file_system(os.path.realpath(path), mounts)} for name, path in paths.items()}


def _extension_locks() -> list[str]:
    """Return the lock files of running or killed compiles. torch waits for ever on those of the killed ones."""
    cache = os.environ.get("XDG_CACHE_HOME") or f"{os.environ.get('HOME', '/')}/.cache"
    folder = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or f"{cache}/torch_extensions")
    return [str(path) for pattern in ("*/lock", "*/*/lock") for path in listing(folder, pattern)]


def file_system(path: str, mounts: str) -> str:
    kinds = {point.replace("\\040", " "): kind for point, kind in re.findall(r"^\S+ (\S+) (\S+)", mounts, re.MULTILINE)}
    return next((kinds[str(each)] for each in (Path(path), *Path(path).parents) if str(each) in kinds), "")
