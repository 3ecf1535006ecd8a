"""What can be learned about the host, the image and torch. Nothing here judges."""

from __future__ import annotations

import json
import os
import platform
import re
import socket
import sys
from pathlib import Path
from typing import Any

MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def manifest() -> dict[str, Any]:
    """Empty outside an environment that torchkiln built."""
    text = _read(Path(sys.prefix, "share", "torchkiln", "manifest.json"))
    return dict(json.loads(text)) if text else {}


def host() -> dict[str, Any]:
    cpu = re.search(r"^model name\s*: (.*)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return {
        "name": socket.gethostname(),
        "cpu": cpu.group(1) if cpu else platform.machine(),
        "cores": usable_cores(),
        "nvidia_driver": _read(Path("/sys/module/nvidia/version")).strip() or None,
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "gpu_masks": {name: os.environ[name] for name in MASKS if name in os.environ},
    }


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allocated = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or ""
    return min(cores, int(allocated)) if allocated.isdigit() else cores


def torch_build(torch: Any) -> dict[str, Any]:
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": getattr(torch.version, "hip", None),
    }


def describe_build(build: dict[str, Any]) -> str:
    kind = f"ROCm {build['hip']}" if build["hip"] else f"CUDA {build['cuda']}" if build["cuda"] else "CPU only"
    return f"torch {build['version']} ({kind})"


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
