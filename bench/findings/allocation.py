"""Slurm's allocation, against the masks and against what torch sees."""

from __future__ import annotations

from typing import Iterator

from .. import masks
from .case import Case, Finding


def hidden(case: Case) -> Finding | None:
    """Return a finding for the mask that leaves no GPU, if there is one."""
    values = case["host"]["gpu_masks"]
    names = masks.in_force(values, rocm=case.vendor == "AMD")
    count = case.present.get(case.vendor or "")
    if case["job"] and not case.allocated and not count:
        return None  # the job is the cause
    for place, name in enumerate(names):
        shown, listed = f"{name}={values[name]!r}", masks.entries(values[name])
        uuids = case["nvidia"]["uuids"] if case.vendor == "NVIDIA" else []
        left = len(listed) if count is None else masks.apply(values[name], count, uuids)
        if left:
            count = left
            continue
        if not listed:
            why = f"{shown} names no GPU, which hides them all"
        elif place:
            why = f"{shown} counts within the {count} GPU(s) that {names[0]} leaves, so together they hide them all"
        elif not listed[0].isdigit():
            why = f"{shown} names a GPU or MIG device that is not on this node"
        elif case["job"] and listed[0] in case["job"]["gpu_ids"]:
            why = f"{shown} holds Slurm's node-global ids, but this job counts its {count} GPU(s) from 0"
        else:
            why = f"{shown} hides every GPU: there are {count}, counted from 0"
        return Finding("gpus-hidden", case.severity, why, _unset(case, name, second=place > 0))
    return None


def _unset(case: Case, name: str, *, second: bool) -> str:
    return (
        f"leave {name} as Slurm sets it: do not export it yourself" if case["job"] and not second else f"unset {name}"
    )


def judge(case: Case) -> Iterator[Finding]:
    job, seen = case["job"], case["gpu_count"] or 0
    if seen:
        yield from _double_mask(case)
    if not job:
        return
    if case.allocated and case["asked"] == "cpu":
        message = f"job {job['id']} holds {case.allocated} GPU(s), and only the CPU is used"
        yield Finding("gpus-unused", "warning", message, "leave out --gres, or use --device cuda with a GPU flavor")
    elif 0 < seen * job["tasks"] < case.allocated:
        mask = ", ".join(f"{name}={value}" for name, value in case["host"]["gpu_masks"].items())
        message = f"job {job['id']} holds {case.allocated} GPUs on this node, but torch sees {seen}"
        fix = f"ask for {seen}, or leave the mask as Slurm sets it" + (f" (it is {mask})" if mask else "")
        if "MIG-" in mask:
            message, fix = f"{message}: a process can use only one MIG device", "start one process for each"
        yield Finding("gpus-unused", "warning", message, fix)
    elif seen > case.allocated and (case.allocated or not job["whole_node"]):
        message = f"torch sees {seen} GPU(s), but job {job['id']} holds {case.allocated}: the others are not yours"
        fix = "ask for them with --gres, and let Slurm's CUDA_VISIBLE_DEVICES reach the container"
        yield Finding("gpus-not-allocated", "warning", message, fix)


def _double_mask(case: Case) -> Iterator[Finding]:
    values = case["host"]["gpu_masks"]
    names = masks.in_force(values, rocm=case.vendor == "AMD")
    if len(names) == 2:
        first, second = (masks.entries(values[name]) for name in names)
        if second != [str(number) for number in range(len(first))]:
            message = f"{names[1]}={values[names[1]]} counts within {names[0]}={values[names[0]]}, and masks it again"
            yield Finding("double-mask", "warning", message, f"unset {names[1]}")
