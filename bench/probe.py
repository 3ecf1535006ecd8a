"""Gathering every fact that the doctor judges. torch and the user's packages are tried in child processes."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
from time import perf_counter
from typing import Any, Sequence

from . import children, devices, facts, gpus, surroundings
from .errors import DeviceError
from .workloads import BACKWARD, MATMUL

_COMPANIONS = ("torchvision", "torchaudio")


def gather(device: str, seconds: float) -> dict[str, Any]:
    gathered = {**without_torch(device), **children.ask("torch", {"device": device}, seconds)}
    companions = [name for name in _COMPANIONS if name in gathered["environment"]["packages"]]
    modules = sorted({*facts.manifest().get("imports", ()), *companions}) if "torch" in gathered else []
    return {**gathered, "imports": _try_imports(modules, seconds)}


def without_torch(device: str) -> dict[str, Any]:
    return {
        "asked": device.strip().lower(),
        "locked": bool(facts.manifest()),
        "host": facts.host(),
        "container": facts.container(),
        "job": facts.job(),
        "nvidia": gpus.nvidia(),
        "amd": gpus.amd(),
        "environment": surroundings.gather(),
    }


def _try_imports(waiting: list[str], seconds: float) -> dict[str, str | None]:
    failures: dict[str, str | None] = {}
    while waiting:
        answers = children.ask("imports", {"modules": waiting}, seconds)
        ended = answers.pop("ended", None)
        waiting = [name for name in waiting if name not in answers]
        if waiting:  # the first one left is the one that took the child down
            answers[waiting.pop(0)] = ended
        failures.update(answers)
    return failures


def try_imports(tell: children.Tell, modules: Sequence[str]) -> None:
    for name in modules:
        tell(name, children.failure(importlib.import_module, name))


def import_torch(tell: children.Tell) -> Any:
    """None if it cannot be imported."""
    os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)  # it would turn fp32 into tf32
    os.environ["HIPBLASLT_ALLOW_TF32"] = "1"  # without it, ROCm ignores the switch that allows tf32
    start = perf_counter()
    problem = children.failure(importlib.import_module, "torch")
    tell(*(("ended", problem) if problem else ("import_s", perf_counter() - start)))
    return None if problem else importlib.import_module("torch")


def try_torch(tell: children.Tell, device: str) -> None:
    torch = import_torch(tell)
    if torch:
        try_devices(tell, torch, device, ())


def try_devices(tell: children.Tell, torch: Any, device: str, gpu_ids: Sequence[int]) -> list[devices.Device]:
    """The devices that were asked for, if all of them work."""
    build = facts.torch_build(torch)
    tell("torch", build)
    if importlib.util.find_spec("numpy"):
        tell("numpy", children.failure(lambda: torch.ones(1).numpy()))
    if build["cuda"] or build["hip"]:
        tell("compiled_for", (getattr(torch._C, "_cuda_getArchFlags", str)() or "").split())
        tell("libcuda", _libcuda() if build["cuda"] else {})
        tell("trying", "the GPU driver")
        tell("gpu_count", devices.gpu_count(torch))
        if not devices.gpu_count(torch):
            tell("no_gpu", devices.why_no_gpu(torch))
    try:
        chosen = devices.choose(torch, device, gpu_ids, facts.job())
    except DeviceError as error:
        tell("refused", {"message": str(error), "fix": error.hint})
        return []
    tried = []
    for each in chosen:
        tell("trying", f"{each.id} ({each.name})")
        tried.append({**each.facts(), "failure": children.failure(_compute, torch, each.id)})
        tell("devices", tried)
    tell("loaded_libraries", surroundings.loaded_gpu_libraries())
    return [] if any(each["failure"] for each in tried) else chosen


def _libcuda() -> dict[str, Any]:
    """The newest CUDA that the driver's library supports, or why it cannot be loaded."""
    level = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(level))
    except (OSError, AttributeError) as error:
        return {"error": str(error)}
    return {"cuda": f"{level.value // 1000}.{level.value % 1000 // 10}"} if level.value else {}


def _compute(torch: Any, device: str) -> None:
    for workload in (MATMUL, BACKWARD):
        error = workload.prepare(torch, 256, device, torch.float32).error()
        if not error < 1e-2:  # loose enough for tf32
            raise ArithmeticError(f"{workload.name} gave a wrong result, with a relative error of {error:.1e}")
