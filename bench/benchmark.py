"""Checking and timing every workload, into one result."""

from __future__ import annotations

import math
import os
import platform
import statistics
from datetime import datetime, timezone
from typing import Any, Sequence

from . import devices, facts, timing
from .errors import DeviceError
from .workloads import WORKLOADS, Workload, operands

FORMAT = 1
# fp32 errs by about 1e-6 at these sizes, and tf32 in its place by 3e-4 or more.
TOLERANCE = 1e-4


def import_torch() -> Any:
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # it would turn fp32 into tf32
    try:
        import torch
    except Exception as error:  # a broken install can raise anything
        raise DeviceError(f"cannot import torch: {error}", "`torchkiln doctor` says more") from error
    return torch


def run(torch: Any, device: str, gpu_ids: Sequence[int], threads: int, repeats: int) -> dict[str, Any]:
    chosen = devices.choose(torch, device, gpu_ids)
    torch.set_num_threads(threads or min(torch.get_num_threads(), facts.usable_cores()))
    _turn_off_tf32(torch)
    build, manifest = facts.torch_build(torch), facts.manifest()
    unused_gpu_build = chosen[0].type == "cpu" and bool(build["cuda"] or build["hip"])
    no_gpu = unused_gpu_build and not devices.gpu_count(torch)
    return {
        "format": FORMAT,
        "created": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        "build": {key: manifest[key] for key in ("name", "id", "kind", "variant")} if manifest else None,
        "torch": build,
        "python": platform.python_version(),
        "host": facts.host(),
        "devices": [{"id": each.id, "type": each.type, "name": each.name} for each in chosen],
        "no_gpu": devices.why_no_gpu(torch) if no_gpu else None,
        "threads": torch.get_num_threads(),
        "measurements": [_measure(torch, work, each, repeats) for each in chosen for work in WORKLOADS],
        "packages": manifest.get("packages", {}),
    }


def _turn_off_tf32(torch: Any) -> None:
    # torch raises an error once its old and its new switch have both been used.
    new = tuple(int(part) for part in torch.__version__.split(".")[:2]) >= (2, 9)
    setattr(torch.backends.cuda.matmul, *(("fp32_precision", "ieee") if new else ("allow_tf32", False)))


def _measure(torch: Any, workload: Workload, device: devices.Device, repeats: int) -> dict[str, Any]:
    size = workload.cpu_size if device.type == "cpu" else workload.gpu_size
    try:
        prepared = workload.prepare(torch, *operands(torch, size, device.id))
        error = prepared.error()
        samples = timing.sample(prepared.step, lambda: device.synchronize(torch), repeats)
    except RuntimeError as failure:
        cause = str(failure).strip().partition("\n")[0]
        raise DeviceError(f"{workload.name} failed on {device.name}: {cause}", "run torchkiln-doctor") from failure
    median = statistics.median(samples)
    return {
        "workload": workload.name,
        "precision": "fp32",
        "size": size,
        "device": device.id,
        "median_s": median,
        "tflops": workload.flop(size) / median / 1e12,
        "samples_s": samples,
        "relative_error": error if math.isfinite(error) else None,  # JSON has no NaN
        "correct": error < TOLERANCE,
    }
