"""Gathering every fact that the doctor judges. torch and the user's packages are tried in child processes."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import os
import re
import shutil
import sys
from time import perf_counter
from typing import Any, Sequence

from . import children, devices, facts, gpus, surroundings
from .errors import DeviceError
from .selftest import compiling, training
from .selftest.check import Skipped
from .workloads import BACKWARD, MATMUL

_COMPANIONS = ("torchvision", "torchaudio")
# These load a library that no wheel brings, so they are tried even if only another package asked for them.
_LOADERS = {"mpi4py": "mpi4py.MPI", "torchcodec": "torchcodec.decoders"}
_STATX_BASIC_STATS, _STATX_BTIME = 0x7FF, 0x800
_STATX_SECONDS = 10


def gather(device: str, seconds: float, with_compile: bool = False, needs: Sequence[str] = ()) -> dict[str, Any]:
    """Return the facts. Each of a project's `needs` is MODULE, MODULE:NAME, or a program's name after a `!`."""
    gathered = {**without_torch(device), **children.ask("torch", {"device": device}, seconds)}
    if gathered["container"]:
        told = children.ask("birth-time", {}, _STATX_SECONDS)
        gathered["statx_hangs"] = told.get("statx") == "asked" and "hung" in told.get("ended", "")
    if "torch" not in gathered:
        return {**gathered, "imports": {}}
    installed = gathered["environment"]["packages"]
    modules = sorted({*facts.manifest().get("imports", ()), *(name for name in _COMPANIONS if name in installed)})
    loaders = [module for name, module in _LOADERS.items() if name in installed]
    wanted = [each for each in needs if not each.startswith("!")]
    tried = _try_imports(list(dict.fromkeys([*modules, *loaders, *wanted])), seconds)
    imports = {name: tried[name] for name in (*modules, *loaders)}
    lacking = {each: "it is not on PATH" for each in needs if each not in wanted and not shutil.which(each[1:])}
    gathered["unmet_needs"] = {**{name: tried[name] for name in wanted if tried[name]}, **lacking}
    for module in loaders:  # only its failure is news, and that outweighs the success of its top module
        top = module.partition(".")[0]
        imports.pop(top if imports[module] else module, None)
    if with_compile and gathered.get("devices"):
        told = children.ask("compile", {"device": gathered["devices"][0]["id"]}, seconds)
        gathered["compile"] = {"device": gathered["devices"][0]["id"], "failure": told.get("ended")}
    return {**gathered, "imports": imports}


def without_torch(device: str) -> dict[str, Any]:
    return {
        "asked": device.strip().lower(),
        "locked": bool(facts.manifest()),
        "gpu_code": facts.manifest().get("gpu_code", {}),
        "compiled_here": facts.manifest().get("compiled_here", []),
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
        retried = set()
        for name, failure in list(answers.items())[1:]:
            # An earlier import may be to blame, so it is tried alone. One try settles a failure that repeats itself.
            if failure and "hung for" not in failure and failure not in retried:
                answers.update(_try_imports([name], seconds))
                retried.add(answers[name])
        failures.update(answers)
    return failures


def try_imports(tell: children.Tell, modules: Sequence[str]) -> None:
    os.environ["MPI4PY_RC_INITIALIZE"] = "false"  # starting MPI could hang outside a launcher
    for name in modules:
        failure = children.failure(_import, name)
        if re.search("cannot open shared|undefined symbol", failure or ""):  # it may count on what torch has loaded
            importlib.import_module("torch")
            failure = children.failure(_import, name)
        tell(name, failure)


def try_birth_time(tell: children.Tell) -> None:
    """Ask when a file of the image was made, as Rust and Java do for each file that they read."""
    statx, answer = ctypes.CDLL(None).statx, ctypes.create_string_buffer(256)
    statx(0, os.fsencode(sys.executable), 0, _STATX_BASIC_STATS, answer)  # a slow disk delays this call, not the next
    tell("statx", "asked")
    statx(0, os.fsencode(sys.executable), 0, _STATX_BTIME, answer)
    tell("statx", "answered")


def _import(target: str) -> None:
    """Do what `import MODULE` or `from MODULE import NAME` does."""
    module, _, name = target.partition(":")
    found = __import__(module, fromlist=[name] if name else [])
    if name and not hasattr(found, name):
        raise ImportError(f"cannot import name {name!r} from {module!r}")


def try_compile(tell: children.Tell, device: str) -> None:
    """Compile and run a small function, with empty caches so that nothing is taken from an earlier success."""
    try:
        compiling.compile_a_function(importlib.import_module("torch"), device)
    except Skipped as skipped:
        raise RuntimeError(skipped.args[0]) from skipped
    except Exception as error:
        raise RuntimeError(children.root_cause(error)) from error


def import_torch(tell: children.Tell) -> Any:
    """Import torch and return it, or None if that fails."""
    start = perf_counter()
    problem = children.failure(importlib.import_module, "torch")
    tell(*(("ended", problem) if problem else ("import_s", perf_counter() - start)))
    return None if problem else importlib.import_module("torch")


def try_torch(tell: children.Tell, device: str) -> None:
    torch = import_torch(tell)
    if torch:
        try_devices(tell, torch, device, ())


def try_devices(tell: children.Tell, torch: Any, device: str, gpu_ids: Sequence[int]) -> list[devices.Device]:
    """Compute on the devices that were asked for, and return them if all of them work."""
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
    """Return the newest CUDA that the driver's library supports, or why it cannot be loaded."""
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
    # These go through cuDNN or MIOpen, which can fail where a matrix product works.
    training.convolution(torch, device)
    training.batch_norm(torch, device)
