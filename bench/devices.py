"""Choosing devices. One that is asked for by name is never swapped for another."""

from __future__ import annotations

import re
import warnings
from dataclasses import asdict, dataclass
from typing import Any, Sequence

from . import facts
from .errors import BenchError, DeviceError


@dataclass(frozen=True)
class Device:
    id: str
    """As torch writes it: cpu, mps, cuda:0. ROCm's GPUs are cuda too."""
    name: str
    architecture: str | None = None
    """sm_80 or gfx90a."""
    memory: int | None = None

    @property
    def type(self) -> str:
        return self.id.partition(":")[0]

    def facts(self) -> dict[str, Any]:
        return {**asdict(self), "type": self.type}

    def synchronize(self, torch: Any) -> None:
        if self.type == "cuda":
            torch.cuda.synchronize(self.id)
        elif self.type == "mps":
            torch.zeros(1, device="mps").item()  # torch.mps.synchronize needs torch 2


def parse_device(text: str) -> tuple[str, list[int]]:
    found = re.fullmatch(r"(auto|cpu|mps)|(cuda|rocm)(?::([0-9]+))?", text.strip().lower())
    if not found:
        raise BenchError(f"{text!r} is not a device", "use auto, cpu, cuda, cuda:N, rocm or mps")
    return found.group(1) or found.group(2), [int(found.group(3))] if found.group(3) else []


def choose(torch: Any, wanted: str, gpu_ids: Sequence[int] = (), job: dict[str, Any] | None = None) -> list[Device]:
    """Return the devices that were asked for. With no ids, those are all of the job's GPUs."""
    kind, ids = parse_device(wanted)
    ids = list(gpu_ids) or ids
    # With no device cgroups, a job that holds no GPU sees everyone else's.
    others_only = bool(job and not job["gpus"] and not job["whole_node"])
    if ids and others_only:
        raise DeviceError(f"there is no GPU {ids[0]} in this allocation", "ask Slurm for one, as in --gres=gpu:1")
    if kind == "auto":
        kind = "cuda" if ids or (gpu_count(torch) and not others_only) else "mps" if _has_mps(torch) else "cpu"
    if kind == "cpu":
        return [Device("cpu", facts.host()["cpu"])]
    if kind == "mps":
        if not _has_mps(torch):
            raise DeviceError("mps was asked for, but it is not available", "it needs a Mac and torch 1.12 or later")
        return [Device("mps", "Apple GPU")]
    return _gpus(torch, kind, ids, job["gpus"] if job else 0)


def _gpus(torch: Any, kind: str, ids: list[int], allocated: int) -> list[Device]:
    hip = facts.torch_build(torch)["hip"]
    count = gpu_count(torch) if hip or kind == "cuda" else 0
    if not count:
        raise DeviceError(f"{kind} was asked for, but torch sees no such GPU", "run torchkiln-doctor")
    count = min(count, allocated or count)
    for number in ids:
        if number >= count:
            message = f"there is no GPU {number} {'in this allocation' if allocated else 'in sight'}"
            raise DeviceError(message, f"ids count from 0 within the job: use 0 to {count - 1}")
    return [_gpu(number, torch.cuda.get_device_properties(number), hip) for number in ids or range(count)]


def _gpu(number: int, properties: Any, hip: str | None) -> Device:
    gfx = getattr(properties, "gcnArchName", "").partition(":")[0]
    architecture = (gfx or None) if hip else f"sm_{properties.major}{properties.minor}"
    return Device(f"cuda:{number}", properties.name, architecture, properties.total_memory)


def gpu_count(torch: Any) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # why_no_gpu gives the same cause
        return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def why_no_gpu(torch: Any) -> str:
    """Return torch's own reason for seeing no GPU, without its advice."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.init()
    except Exception as error:  # the class differs between releases
        numbered = re.search(r"Error \d+: .*", str(error))
        return numbered.group() if numbered else re.split(r"\. |\n", str(error).strip())[0]
    return "torch counts no devices"


def _has_mps(torch: Any) -> bool:
    return hasattr(torch.backends, "mps") and bool(torch.backends.mps.is_available())
