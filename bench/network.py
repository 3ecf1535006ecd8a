"""The node's fast network, and which of the parts that NCCL needs for it this environment has."""

from __future__ import annotations

import ctypes
import os
import resource
import sys
from pathlib import Path
from typing import Any

from .children import failure
from .facts import listing


def gather(root: Path = Path("/")) -> dict[str, Any]:
    adapters = listing(root / "sys/class/infiniband")
    slingshot = bool(listing(root / "dev", "cxi[0-9]*") or listing(root / "sys/class/cxi"))
    verbs = bool(adapters) and _loads("libibverbs.so.1")
    return {
        "infiniband": bool(adapters),
        "verbs": verbs,
        "verbs_files": bool(listing(root / "dev/infiniband", "uverbs*")),
        "verbs_devices": _verbs_devices() if verbs else 0,
        "efa": any(path.name.startswith(("efa", "rdmap")) for path in adapters),
        "slingshot": slingshot,
        "locked_memory": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0],
        "fabric": _fabric() if slingshot or adapters else {},
    }


def _loads(library: str) -> bool:
    return not all(failure(ctypes.CDLL, name) for name in (library, f"{sys.prefix}/lib/{library}"))


def _verbs_devices() -> int:
    """Count the adapters that libibverbs lists, which are those for which it has a provider."""
    count = ctypes.c_int()
    failure(lambda: ctypes.CDLL("libibverbs.so.1").ibv_get_device_list(ctypes.byref(count)))
    return count.value


def _fabric() -> dict[str, bool]:
    named = os.environ.get("NCCL_NET_PLUGIN", "")
    plugins = ["libnccl-net.so", "librccl-net.so", *([named, f"libnccl-net-{named}.so"] if named else [])]
    return {"plugin": any(map(_loads, plugins)), "libfabric": _loads("libfabric.so.1"), "libcxi": _loads("libcxi.so.1")}
