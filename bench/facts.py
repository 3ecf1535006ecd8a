"""What can be learned about the host, the job and the image. Nothing here judges."""

from __future__ import annotations

import json
import os
import platform
import re
import socket
import sys
from pathlib import Path
from typing import Any, Mapping

from .masks import MASKS

_GRACE = "jep106:036b:0241"
_ARM_CORES = {
    ("0x41", "0xd0c"): "Arm Neoverse N1",
    ("0x41", "0xd40"): "Arm Neoverse V1",
    ("0x41", "0xd49"): "Arm Neoverse N2",
    ("0x41", "0xd4f"): "Arm Neoverse V2",
    ("0x41", "0xd84"): "Arm Neoverse V3",
    ("0x41", "0xd85"): "Arm Cortex-X925",
    ("0x41", "0xd87"): "Arm Cortex-A725",
    ("0x41", "0xd8e"): "Arm Neoverse N3",
    ("0x46", "0x001"): "Fujitsu A64FX",
    ("0xc0", "0xac3"): "AmpereOne",
}


def manifest() -> dict[str, Any]:
    """Return the image's manifest, which is empty outside an environment that torchkiln built."""
    text = read(Path(sys.prefix, "share", "torchkiln", "manifest.json"))
    return dict(json.loads(text)) if text else {}


def host() -> dict[str, Any]:
    return {
        "name": socket.gethostname(),
        "cpu": cpu_name(),
        "machine": platform.machine(),
        "page_size": os.sysconf("SC_PAGE_SIZE"),
        "cores": usable_cores(),
        "slurm_job": os.environ.get("SLURM_JOB_ID"),
        "gpu_masks": {name: os.environ[name] for name in MASKS if name in os.environ},
    }


def cpu_name(root: Path = Path("/")) -> str:
    """Return the CPU's name. An Arm kernel gives only the numbers of the core's maker and design."""
    info = read(root / "proc/cpuinfo")
    designs = re.findall(r"CPU implementer\s*: (\w+)[^$]*?CPU part\s*: (\w+)", info)
    cores = " and ".join(dict.fromkeys(_ARM_CORES.get(each, "Arm core {}:{}".format(*each)) for each in designs))
    if cores:
        is_grace = read(root / "sys/devices/soc0/soc_id").strip() == _GRACE
        return f"NVIDIA Grace ({cores})" if is_grace else cores
    model = re.search(r"^model name\s*: (.*)", info, re.MULTILINE)
    return model.group(1) if model else platform.machine()


def container(environ: Mapping[str, str] = os.environ, root: Path = Path("/")) -> str | None:
    """Return the runtime that started this container. Our images have /.singularity.d under all of them."""
    signs = {
        "apptainer": "APPTAINER_CONTAINER" in environ,
        "singularity": "SINGULARITY_CONTAINER" in environ,
        "podman": (root / "run/.containerenv").exists(),
        "docker": (root / ".dockerenv").exists(),
        "enroot": (root / "etc/rc").is_file() and (root / ".singularity.d").is_dir(),  # which leaves no mark of its own
    }
    by_default = "singularity" if (root / ".singularity.d").is_dir() else None
    return next((name for name, found in signs.items() if found), by_default)


def job(environ: Mapping[str, str] = os.environ, node_cores: int = 0) -> dict[str, Any] | None:
    """Return what Slurm gave this process. Its GPU ids are node-global, so they are good only for counting."""
    if "SLURM_JOB_ID" not in environ:
        return None
    ids = environ.get("SLURM_STEP_GPUS") or environ.get("SLURM_JOB_GPUS") or ""
    return {
        "id": environ["SLURM_JOB_ID"],
        "gpus": _count(environ, "SLURM_GPUS_ON_NODE") or len(re.findall("[^,]+", ids)),
        "gpu_ids": re.findall("[^,]+", ids),
        "tasks": _count(environ, "SLURM_STEP_NUM_TASKS") or _count(environ, "SLURM_NTASKS") or 1,
        "whole_node": _count(environ, "SLURM_CPUS_ON_NODE") >= (node_cores or _node_cores()),
        # salloc's shell stays on the login node.
        "elsewhere": "SLURM_JOB_NODELIST" in environ and not {"SLURMD_NODENAME", "SLURM_CPUS_ON_NODE"} & set(environ),
    }


def _node_cores() -> int:
    """Return the number of physical cores, since Slurm may count those where the kernel counts threads."""
    threads = 2 if read(Path("/sys/devices/system/cpu/smt/active")).strip() == "1" else 1
    return (os.cpu_count() or threads) // threads


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    allocated = _count(os.environ, "SLURM_CPUS_PER_TASK") or _count(os.environ, "SLURM_CPUS_ON_NODE")
    return min(cores, allocated or cores)


def spare_memory() -> int | None:
    """Return the job's memory in bytes, or outside a job half of what is free."""
    per_node = _count(os.environ, "SLURM_MEM_PER_NODE")
    allocated = per_node or _count(os.environ, "SLURM_MEM_PER_CPU") * _count(os.environ, "SLURM_CPUS_ON_NODE")
    return allocated << 20 or free_host_memory() // 2 or None


def free_host_memory(root: Path = Path("/")) -> int:
    """Return the free bytes, less the GPUs' memory, which a Grace kernel counts as NUMA nodes with no CPU."""
    nodes = listing(root / "sys/devices/system/node", "node[0-9]*")
    of_gpus = "".join(read(node / "meminfo") for node in nodes if not read(node / "cpulist").strip())
    available = sum(map(int, re.findall(r"MemAvailable:\s+(\d+)", read(root / "proc/meminfo"))))
    return max(0, available - sum(map(int, re.findall(r"MemFree:\s+(\d+)", of_gpus)))) << 10


def torch_build(torch: Any) -> dict[str, Any]:
    return {
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": getattr(torch.version, "hip", None),
    }


def describe_build(build: dict[str, Any]) -> str:
    kind = f"ROCm {build['hip']}" if build["hip"] else f"CUDA {build['cuda']}" if build["cuda"] else "CPU only"
    return f"torch {build['version']} ({kind})"


def numbers(version: str) -> tuple[int, ...]:
    """2.4.1+cu121 as (2, 4, 1), for comparing."""
    found = re.match(r"[\d.]*", version)
    return tuple(int(part) for part in (found.group() if found else "").split(".") if part)


def read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def listing(folder: Path, pattern: str = "*") -> list[Path]:
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def _count(environ: Mapping[str, str], name: str) -> int:
    return int(environ[name]) if environ.get(name, "").isdigit() else 0
