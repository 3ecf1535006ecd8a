"""Finding the largest size at which the user's step does not run out of memory."""

from __future__ import annotations

import gc
import re
import resource
import sys
import time
from pathlib import Path
from typing import Any, Callable

from . import children, devices, facts, probe, user_code
from .errors import BenchError, DeviceError, UserCodeError

_OUT_OF_MEMORY = re.compile(
    r"out of memory|ALLOC_FAILED|can't allocate memory|bad_alloc|Cannot allocate|too much memory"
)
# What a process that is nearly out of memory may die of instead.
_SIDE_EFFECTS = re.compile(
    r"nable to find an? (engine|valid cuDNN)|STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)|signal 6|creation failed"
)
_DAY = 86400
_PATIENCE_SECONDS, _NEAR_ENOUGH = 60, 0.01


def run(target: str, device: str, start: int, most: int, margin: float, memory: int) -> dict[str, Any]:
    """Find the largest size that fits, between `low`, which is known to, and `high`, which is known not to."""
    user_code.check_name(target)
    bounds = {"low": 0, "high": most + 1}
    told: dict[str, Any] = {}
    began = time.time()
    arguments = {"target": target, "device": device, "start": start, "most": most, "memory": memory, "began": began}
    while not settled(bounds["low"], bounds["high"], most, time.time() - began):
        told = children.ask("fit", {**arguments, **bounds}, _DAY)
        if "bounds" not in told:
            told.setdefault("ended", "it exited")
        bounds = told.get("bounds", bounds)
        if "refused" in told:
            raise {"device": DeviceError, "target": BenchError, "step": UserCodeError}[told["kind"]](*told["refused"])
        if "ended" in told:
            # The kernel or the C library may end a process for memory before Python hears of it.
            if "trying" not in told or not _short_of_memory(told["ended"], bounds["low"]):
                raise UserCodeError(f"{target} stopped: {told['ended']}", "run it by itself, with a small size")
            bounds["high"] = told["trying"]
    if not bounds["low"]:
        raise DeviceError(f"{target} runs out of memory even at size 1", "use a smaller model, or a larger device")
    return {
        "format": 1,
        "largest": bounds["low"],
        "recommended": max(1, int(bounds["low"] * (100 - margin) // 100)),
        "margin_percent": margin,
        "limited_by": "max" if bounds["low"] == most else "memory",
        "device": told["device"],
        "memory": told["memory"],
    }


def _short_of_memory(failure: str, fitted: int) -> bool:
    """Return whether a failure means a lack of memory. An indirect sign counts only once some size has worked."""
    return bool(_OUT_OF_MEMORY.search(failure) or (fitted and _SIDE_EFFECTS.search(failure)))


def next_size(low: int, high: int, start: int, most: int) -> int:
    """Double until a size fails, then halve the gap."""
    return min(max(2 * low, start), most) if high > most else (low + high) // 2


def settled(low: int, high: int, most: int, seconds: float) -> bool:
    """Return whether to stop searching. Slow steps are not spent on digits that the margin takes away again."""
    near = high <= most and high - low <= low * _NEAR_ENOUGH
    return high - low <= 1 or (near and seconds > _PATIENCE_SECONDS)


def search(
    tell: children.Tell, target: str, device: str, start: int, most: int, memory: int, began: float, low: int, high: int
) -> None:
    """Try sizes in the child process, until the search is settled or the child is killed."""
    torch = probe.import_torch(tell)
    if not torch:
        return
    try:
        chosen = devices.choose(torch, device)[0]
        tell("device", chosen.facts())
        tell("memory", _limit_memory(torch, chosen, memory))
        step = user_code.load(target)
        while not settled(low, high, most, time.time() - began):
            size = next_size(low, high, start, most)
            tell("trying", size)
            low, high = (size, high) if _fits(torch, chosen, step, size, low) else (low, size)
            tell("bounds", {"low": low, "high": high})
    except BenchError as error:
        tell("kind", {DeviceError: "device", UserCodeError: "step"}.get(type(error), "target"))
        tell("refused", [str(error), error.hint])


def _limit_memory(torch: Any, device: devices.Device, asked: int) -> int | None:
    if device.type == "cuda" and device.memory:
        torch.cuda.set_device(device.id)
        if asked:
            torch.cuda.set_per_process_memory_fraction(min(1.0, asked / device.memory))
        return min(asked or device.memory, device.memory)
    # With no limit, the search would push a shared machine until the kernel killed something.
    limit = asked or facts.spare_memory()
    if limit and sys.platform == "linux":
        torch.set_num_threads(min(torch.get_num_threads(), facts.usable_cores()))
        torch.ones(1 << 20).sum()  # its threads' stacks must exist before the limit is counted from here
        used = re.search(r"VmData:\s+(\d+)", facts.read(Path("/proc/self/status")))
        resource.setrlimit(resource.RLIMIT_DATA, (limit + int(used.group(1) if used else 0) * 1024,) * 2)
    return limit


def _fits(torch: Any, device: devices.Device, step: Callable[[int], object], size: int, fitted: int) -> bool:
    try:
        for _ in range(2):  # an optimizer's state exists only from the second step on
            step(size)
        device.synchronize(torch)
        fits = True
    except Exception as error:
        if not (isinstance(error, MemoryError) or _short_of_memory(str(error), fitted)):
            hint = "it must take a size and do one step; --start and --max keep to the sizes that it accepts"
            raise UserCodeError(f"the step fails at size {size}: {user_code.cause(error)}", hint) from error
        fits = False
    gc.collect()
    torch.cuda.empty_cache()
    return fits
