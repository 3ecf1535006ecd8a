"""The variables that choose which GPUs a process sees."""

from __future__ import annotations

import re
from typing import Mapping

MASKS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def entries(mask: str) -> list[str]:
    """Return a mask's entries as drivers read them: one that names no GPU ends the list, and a repeat empties it."""
    found: list[str] = []
    for entry in (part.strip() for part in mask.split(",")):
        if not re.fullmatch(r"[0-9]+|(GPU|MIG)-\S+", entry):
            break
        if entry in found:
            return []
        found.append(entry)
    return found


def in_force(masks: Mapping[str, str], *, rocm: bool) -> list[str]:
    """Return the variables that apply, in order. On ROCm the second counts within what the first left."""
    if not rocm:
        return [name for name in ("CUDA_VISIBLE_DEVICES",) if name in masks]
    second = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in masks else "CUDA_VISIBLE_DEVICES"
    return [name for name in ("ROCR_VISIBLE_DEVICES", second) if name in masks]


def apply(mask: str, count: int, uuids: list[str]) -> int:
    """How many of `count` GPUs the mask leaves. With no known uuids, any uuid is taken on trust."""
    left = 0
    for entry in entries(mask):
        old_mig = re.sub(r"^MIG-(GPU-[^/]+)/.*", r"\1", entry)
        if not (int(entry) < count if entry.isdigit() else not uuids or any(u.startswith(old_mig) for u in uuids)):
            break
        left += 1
    return left
