"""Tables of GPUs, drivers and flavors. A test holds them to torchkiln's own table of flavors."""

from __future__ import annotations

import platform
import re
from typing import Any, Sequence

from .facts import numbers

OLDEST_DRIVER = {11: "450.80.02", 12: "525.60.13", 13: "580"}
"""By CUDA's major version."""

TOOLKIT_DRIVER = {
    "11.7": "515.43.04",
    "11.8": "520.61.05",
    "12.1": "530.30.02",
    "12.4": "550.54.14",
    "12.6": "560.28.03",
    "12.8": "570.26",
    "12.9": "575.51.03",
    "13.0": "580.65.06",
    "13.2": "595.45.04",
}
"""The driver that each toolkit shipped with. An older one cannot compile its PTX."""

SUGGESTIONS = {
    "cu126": "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "cu130": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
    "cu128": "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120",
    "cu118": "sm_37 sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90",
    "rocm7.2": "gfx900 gfx906 gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201",  # noqa: E501
}
"""Flavors to suggest, the best first, with the GPUs that they are compiled for."""

ARM_SUGGESTIONS = {"cu126": "sm_80 sm_90", "cu130": "sm_80 sm_90 sm_100 sm_110 sm_120"}

# Dense TFLOP/s. The first pattern that matches a device's name counts.
_PRECISIONS = ("fp32", "tf32", "fp16", "bf16")
_PEAKS = {
    r"MIG|H[12]00 NVL|Laptop": (0, 0, 0, 0),
    r"V100-SXM": (15.7, 0, 125, 0),
    r"V100-PCIE": (14, 0, 112, 0),
    r"Quadro RTX 5000$": (11.2, 0, 89.2, 0),
    r"\bT4\b": (8.1, 0, 65, 0),
    r"\bA40\b": (37.4, 74.8, 149.7, 149.7),
    r"\bA100\b": (19.5, 156, 312, 312),
    r"\bL40S\b": (91.6, 183, 362, 362),
    r"H100 PCIe": (51, 378, 756, 756),
    r"\bG?H[12]00\b": (67, 494.5, 989, 989),
    r"MI250X": (47.9, 0, 191.5, 191.5),  # one of a card's two GCDs
    r"MI300X": (163.4, 653.7, 1307, 1307),
}


def peak_tflops(device_name: str, precision: str) -> float | None:
    row = next((row for pattern, row in _PEAKS.items() if re.search(pattern, device_name)), None)
    return (row[_PRECISIONS.index(precision)] or None) if row else None


def device_title(device: dict[str, Any]) -> str:
    """Return a device's name. A GH200's gives the memory of its CPU, so that of the GPU is added."""
    name: str = device["name"]
    if re.search(r"\bG[HB]\d00\b", name) and device.get("memory"):
        return f"{name}, with {device['memory'] / 2**30:.0f} GiB of GPU memory"
    return name


def runs_on(compiled: Sequence[str], gpu: str) -> bool:
    """Machine code serves later GPUs of its own major version, PTX any later GPU, and ROCm only the exact id."""
    if gpu.startswith("gfx"):
        return gpu in [each.partition(":")[0] for each in compiled]
    have = int(gpu[3:])
    return any(
        int(number) <= have and (kind == "compute" or int(number) // 10 == have // 10)
        for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(compiled))
    )


def fitting_flavor(gpus: Sequence[str], driver_cuda: int | None) -> str | None:
    """Return a flavor that serves all of these architectures, under a driver for this major version of CUDA."""
    for flavor, compiled in (ARM_SUGGESTIONS if platform.machine() == "aarch64" else SUGGESTIONS).items():
        too_new = flavor.startswith("cu") and int(flavor[2:4]) > (driver_cuda or 99)
        if not too_new and all(runs_on(compiled.split(), gpu) for gpu in gpus):
            return flavor if gpus or flavor.startswith("cu") else None
    return None


def newest_cuda(driver: str) -> int:
    return max((major for major, oldest in OLDEST_DRIVER.items() if numbers(driver) >= numbers(oldest)), default=10)
