"""Trying torch and the user's packages in child processes, so that a crash or a hang is a fact too."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable, Sequence

from . import devices, facts
from .errors import DeviceError
from .workloads import WORKLOADS, operands

# Generous: a first import from a cold parallel file system can take minutes.
_SECONDS = 300
_MARK = "torchkiln-probe "


def gather(device: str) -> dict[str, Any]:
    """All that the findings are judged from."""
    manifest = facts.manifest()
    gathered = _in_child("torch", [device])
    waiting = list(manifest.get("imports", ())) if "torch" in gathered else []
    gathered["imports"] = {}
    while waiting:
        answers = _in_child("imports", waiting)
        ended = answers.pop("ended", None)
        waiting = [name for name in waiting if name not in answers]
        if waiting:  # the first one left is the one that took the child down
            answers[waiting.pop(0)] = ended
        gathered["imports"].update(answers)
    return {"asked": device, "host": facts.host(), **gathered}


def _in_child(job: str, arguments: Sequence[str]) -> dict[str, Any]:
    """What the child reported, and under `ended` why it stopped if it did not finish."""
    argv = [sys.executable, str(Path(__file__).parent), "probe", job, *arguments]
    try:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False)
        output, last = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        ended = f"it crashed with signal {-done.returncode}" if done.returncode < 0 else last or "it gave up"
        reported = {"ended": ended} if done.returncode else {}
    except subprocess.TimeoutExpired as late:
        output, reported = late.stdout or b"", {"ended": f"it hung for {_SECONDS} seconds"}
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(_MARK):
            reported.update(json.loads(line[len(_MARK) :]))
    return reported


def child_main(job: str, arguments: Sequence[str]) -> int:
    def tell(key: str, value: object) -> None:
        print(f"\n{_MARK}{json.dumps({key: value})}", flush=True)

    if job == "torch":
        _try_torch(arguments[0], tell)
    else:
        for name in arguments:
            tell(name, _failure(importlib.import_module, name))
    os._exit(0)  # a package's threads must not keep the child alive


def _try_torch(device: str, tell: Callable[[str, object], None]) -> None:
    import torch

    build = facts.torch_build(torch)
    tell("torch", build)
    if (build["cuda"] or build["hip"]) and not devices.gpu_count(torch):
        tell("no_gpu", devices.why_no_gpu(torch))
    if importlib.util.find_spec("numpy"):
        tell("numpy", _failure(lambda: torch.ones(1).numpy()))
    every_gpu = range(devices.gpu_count(torch)) if device in ("auto", "cuda", "rocm") else ()
    try:
        chosen = devices.choose(torch, device, every_gpu)
    except DeviceError as error:
        tell("refused", {"message": str(error), "fix": error.hint})
        return
    tried = []
    for each in chosen:
        tried.append({"id": each.id, "name": each.name, "failure": _failure(_compute, torch, each.id)})
        tell("devices", tried)


def _compute(torch: Any, device: str) -> None:
    for workload in WORKLOADS:
        error = workload.prepare(torch, *operands(torch, 256, device)).error()
        if not error < 1e-2:  # loose enough for tf32
            raise ArithmeticError(f"{workload.name} gave a wrong result, with a relative error of {error:.1e}")


def _failure(action: Callable[..., object], *arguments: object) -> str | None:
    try:
        action(*arguments)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}".strip().partition("\n")[0]
    return None
