"""Judging gathered facts. Pure functions; the ids are stable."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator

from .devices import gpu_remedy
from .facts import describe_build

LEVELS = ("error", "warning", "ok")


@dataclass(frozen=True)
class Finding:
    id: str
    level: str
    message: str
    fix: str = ""


def judge(facts: dict[str, Any]) -> list[Finding]:
    """The worst finding comes first."""
    if "torch" not in facts:
        fix = "check the pins on torch and NumPy, then: torchkiln build --upgrade"
        return [Finding("torch-import-failed", "error", f"torch cannot be imported: {facts.get('ended')}", fix)]
    found = [*_gpu(facts), *_devices(facts), *_packages(facts)]
    return sorted(found, key=lambda finding: LEVELS.index(finding.level))


def _gpu(facts: dict[str, Any]) -> Iterator[Finding]:
    build, cause, refused = facts["torch"], facts.get("no_gpu"), facts.get("refused")
    gpu_asked = facts["asked"].startswith(("cuda", "rocm"))
    wrong_vendor = facts["asked"].startswith("rocm") and build["cuda"] and not build["hip"]
    if refused and not (cause and gpu_asked and not wrong_vendor):
        cpu_only = gpu_asked and not (build["cuda"] or build["hip"])
        name = "cpu-only-torch" if cpu_only else "wrong-vendor" if wrong_vendor else "device-missing"
        yield Finding(name, "error", refused["message"], refused["fix"])
    elif cause and facts["asked"] != "cpu":
        level = "error" if gpu_asked else "warning"
        hiding = [
            name for name, value in facts["host"]["gpu_masks"].items() if value.strip() in ("", "-1", "NoDevFiles")
        ]
        if "too old" in cause or "insufficient" in cause:
            fix = "build an older CUDA flavor; `torchkiln flavors` shows the driver that each needs"
            yield Finding("driver-too-old", level, f"the NVIDIA driver is too old for {describe_build(build)}", fix)
        elif hiding:
            fix = f"ask Slurm for a GPU, or: unset {' '.join(hiding)}"
            yield Finding("gpus-hidden", level, f"{' and '.join(hiding)} hides every GPU", fix)
        else:
            yield Finding("no-driver", level, f"no GPU is in sight: {cause}", gpu_remedy(build))


def _devices(facts: dict[str, Any]) -> Iterator[Finding]:
    build = describe_build(facts["torch"])
    for device in facts.get("devices", ()):
        where, failure = f"{device['id']} ({device['name']})", device["failure"]
        if not failure:
            yield Finding("device-works", "ok", f"{build} runs forward and backward on {where}")
        elif "no kernel image" in failure or "invalid device function" in failure:
            fix = "`torchkiln flavors` shows the GPUs that each flavor supports"
            yield Finding("arch-not-supported", "error", f"{build} has no code for {where}", fix)
        else:
            yield Finding("device-failed", "error", f"{where} cannot compute: {failure}", "try another node")
    if "ended" in facts:
        yield Finding("device-failed", "error", f"torch stopped while computing: {facts['ended']}", "try another node")


def _packages(facts: dict[str, Any]) -> Iterator[Finding]:
    if facts.get("numpy"):
        message = f"torch cannot exchange arrays with NumPy: {facts['numpy']}"
        yield Finding("numpy-mismatch", "warning", message, "pin numpy<2 for a torch before 2.3")
    imports = facts.get("imports", {})
    for name, failure in imports.items():
        if failure:
            fix = "add or pin what it needs in the spec; for an old project, try --as-of with a date of its time"
            yield Finding("package-import-failed", "warning", f"`import {name}` fails: {failure}", fix)
    working = [name for name, failure in imports.items() if not failure]
    if working:
        names = ", ".join(working) if len(working) <= 12 else f"{len(working)} modules"
        yield Finding("packages-import", "ok", f"imported {names}")
