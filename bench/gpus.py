"""The node's GPUs and drivers, as the kernel and nvidia-smi show them. torch is not asked."""

from __future__ import annotations

import csv
import os
import re
import shutil
from pathlib import Path
from typing import Any

from .children import run_together
from .facts import listing, read

_SMI_SECONDS = 30


def nvidia(root: Path = Path("/")) -> dict[str, Any]:
    banner = re.search(r"NVRM version:.*?\s(\d+\.[\d.]+)\s", read(root / "proc/driver/nvidia/version"))
    listed = _ask_nvidia_smi() if shutil.which("nvidia-smi") else {"gpus": [], "uuids": [], "smi_error": None}
    loaded = read(root / "sys/module/nvidia/version").strip() or (banner and banner.group(1))
    return {
        **listed,
        "driver": listed.get("driver") or loaded,
        "device_files": sum(map(_may_open, listing(root / "dev", "nvidia[0-9]*"))),
        "uvm": (root / "dev/nvidia-uvm").exists(),
        "cards": sum(
            read(card / "vendor").strip() == "0x10de" and read(card / "class").startswith("0x03")
            for card in listing(root / "sys/bus/pci/devices")
        ),
    }


def amd(root: Path = Path("/")) -> dict[str, Any]:
    """Describe AMD's driver and GPUs. A GPU that the scheduler withholds cannot be read, so it is not listed."""
    targets = [
        int(number)
        for node in listing(root / "sys/class/kfd/kfd/topology/nodes")
        for number in re.findall(r"^gfx_target_version (\d+)", read(node / "properties"), re.MULTILINE)
    ]
    kfd = root / "dev/kfd"
    return {
        "gpus": [f"gfx{n // 10000}{n // 100 % 100:x}{n % 100:x}" for n in targets if n],
        "driver": read(root / "sys/module/amdgpu/version").strip() or None,
        "kfd": "missing" if not kfd.exists() else "open" if os.access(kfd, os.R_OK | os.W_OK) else "denied",
    }


def _may_open(device: Path) -> bool:
    """Return whether a device can be used. A device cgroup leaves other jobs' files in sight, but closed."""
    return os.access(device, os.R_OK | os.W_OK)


def _ask_nvidia_smi() -> dict[str, Any]:
    fields = ["uuid", "name", "driver_version", "compute_cap"]
    code, said = _nvidia_smi(f"--query-gpu={','.join(fields)}", "--format=csv,noheader")
    if "not a valid field" in said:  # driver 470 has no compute_cap
        code, said = _nvidia_smi(f"--query-gpu={','.join(fields[:-1])}", "--format=csv,noheader")
    if code:
        return {"gpus": [], "uuids": [], "smi_error": said.strip().partition("\n")[0] or f"exit code {code}"}
    rows = [dict(zip(fields, row)) for row in csv.reader(said.splitlines(), skipinitialspace=True) if len(row) > 2]
    return {
        "gpus": [{"name": row["name"], "architecture": _architecture(row.get("compute_cap", ""))} for row in rows],
        "uuids": [row["uuid"] for row in rows] + re.findall(r"UUID: (MIG-[^)]+)", _nvidia_smi("-L")[1]),
        "driver": next((row["driver_version"] for row in rows if row["driver_version"][:1].isdigit()), None),
        "smi_error": None,
    }


def _architecture(capability: str) -> str | None:
    return f"sm_{capability.replace('.', '')}" if re.fullmatch(r"\d+\.\d", capability) else None


def _nvidia_smi(*arguments: str) -> tuple[int, str]:
    try:
        [(code, said)] = run_together([["nvidia-smi", *arguments]], _SMI_SECONDS)
    except OSError as error:
        return 1, str(error)
    return (1, f"nvidia-smi hung for {_SMI_SECONDS} seconds") if code is None else (code, said)
