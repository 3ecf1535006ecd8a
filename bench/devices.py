"""Choosing devices. One that is asked for by name is never swapped for another."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from typing import Any, Sequence

from . import facts
from .errors import BenchError, DeviceError


@dataclass(frozen=True)
class Device:
    id: str
    """As torch writes it: cpu, mps, cuda:0. ROCm's GPUs are cuda too."""
    name: str

    @property
    def type(self) -> str:
        return self.id.partition(":")[0]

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


def choose(torch: Any, wanted: str, gpu_ids: Sequence[int] = ()) -> list[Device]:
    kind, ids = parse_device(wanted)
    if gpu_ids and (ids or kind in ("cpu", "mps")):
        raise BenchError(f"--gpu-ids does not go with --device {wanted}", "give one of them")
    ids = list(gpu_ids) or ids
    if kind == "auto":
        kind = "cuda" if ids or gpu_count(torch) else "mps" if _has_mps(torch) else "cpu"
    if kind == "cpu":
        return [Device("cpu", facts.host()["cpu"])]
    if kind == "mps":
        if not _has_mps(torch):
            raise DeviceError("mps was asked for, but it is not available", "it needs a Mac and torch 1.12 or later")
        return [Device("mps", "Apple GPU")]
    return _gpus(torch, kind, ids or [0])


def _gpus(torch: Any, kind: str, ids: list[int]) -> list[Device]:
    build = facts.torch_build(torch)
    if not (build["hip"] or (build["cuda"] and kind == "cuda")):
        flavor = "rocm" if kind == "rocm" else "cu121"
        message = f"{kind} was asked for, but this is {facts.describe_build(build)}"
        raise DeviceError(
            message, f"loading a module will not help; build a GPU flavor: torchkiln build --flavor {flavor}"
        )
    count = gpu_count(torch)
    if not count:
        raise DeviceError(f"{kind} was asked for, but no GPU is in sight: {why_no_gpu(torch)}", gpu_remedy(build))
    for number in ids:
        if number >= count:
            raise DeviceError(f"there is no GPU {number}", f"ids count from 0 within the job: use 0 to {count - 1}")
    return [Device(f"cuda:{number}", torch.cuda.get_device_name(number)) for number in ids]


def gpu_count(torch: Any) -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # why_no_gpu gives the same cause
        return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def why_no_gpu(torch: Any) -> str:
    """torch's own words, without its advice."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.cuda.init()
    except Exception as error:  # the class differs between releases
        return re.split(r"\. |\n", str(error).strip())[0]
    return "torch counts no devices"


def gpu_remedy(build: dict[str, Any]) -> str:
    flag = "--rocm" if build["hip"] else "--nv"
    return f"run on a GPU node, in a job that asks for a GPU, and give apptainer {flag}"


def _has_mps(torch: Any) -> bool:
    return hasattr(torch.backends, "mps") and bool(torch.backends.mps.is_available())
