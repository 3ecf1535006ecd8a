"""Reading the options that say what a job needs."""

import re
from collections.abc import Sequence
from dataclasses import replace

from torchkiln.cluster.allocation import OUR_FLAGS, ResourceRequest
from torchkiln.cluster.arrays import parse_indices
from torchkiln.project.request import AllocationRequest, JobRequest, checked
from torchkiln.system.durations import ADVICE, parse_duration
from torchkiln.system.errors import InputError, UsageError

_USUAL_WARNING, _LONGEST_WARNING = 120, 65535
_RIVALS = {"warn": ("--signal",), "requeue": ("--signal", "--no-requeue"), "array": ("--array", "-a")}
_KNOWN = {"--qos": "qos", "-q": "qos", "--constraint": "constraint", "-C": "constraint", "--ntasks-per-node": "tasks"}


def parse_resources(request: AllocationRequest, nodes: str = "") -> ResourceRequest:
    gpus, time, mem = request.gpus, request.time, request.mem
    try:
        seconds = parse_duration(time) if time else 0
    except ValueError as error:
        raise InputError(f"--time cannot be {time!r}", ADVICE) from error
    extra = list(map(_sbatch_option, request.sbatch))
    # The profile and the script must know of these, however they were given.
    known = {_KNOWN[name]: value for name, value in extra if name in _KNOWN}
    tasks = checked("--ntasks-per-node", known.get("tasks", "1"), "[1-9][0-9]{0,3}", "give a number")
    return ResourceRequest(
        gpus=int(checked("--gpus", gpus, "[0-9]{1,4}", "give the number of GPUs on each node")) if gpus else None,
        gpu_type=checked("--gpu-type", request.gpu_type, r"[\w.+-]*", "give Slurm's name for it, as in a100"),
        nodes=int(checked("--nodes", nodes or "1", "[1-9][0-9]{0,4}", "give a number")),
        seconds=seconds,
        mem=checked("--mem", mem.upper(), r"([0-9]+([KMGT]B?)?)?", "write it as 32G").removesuffix("B"),
        cpus=int(checked("--cpus", request.cpus, "([1-9][0-9]{0,3})?", "give the number of cores on each node") or 0),
        account=checked("--account", request.account),
        partition=checked("--partition", request.partition),
        qos=checked("--qos", request.qos or known.get("qos", "")),
        constraint=checked("--constraint", request.constraint or known.get("constraint", "")),
        tasks_per_node=int(tasks),
        extra=tuple((name, value) for name, value in extra if name not in _KNOWN),
    )


def parse_job_resources(request: JobRequest) -> ResourceRequest:
    resources = parse_resources(request.allocation, request.nodes)
    if request.snapshot and request.no_snapshot:
        raise UsageError("--snapshot does not go with --no-snapshot", "give one of them")
    requeue = checked("--requeue", request.requeue, "[0-9]{0,4}", "give the most times that the job may be requeued")
    warn = _warning(request.warn) if request.warn else _USUAL_WARNING if requeue else 0
    passed = dict(resources.extra)
    for flag, names in _RIVALS.items():
        if getattr(request, flag) and (name := next((name for name in names if name in passed), "")):
            raise UsageError(f"--{flag} does not go with --sbatch={name}", "give one of them")
    if request.array:
        parse_indices(checked("--array", request.array))
    return replace(
        resources,
        after=_job_ids("--after", request.after),
        after_any=_job_ids("--after-any", request.after_any),
        tasks_per_node=0 if request.task_per_gpu else resources.tasks_per_node,
        array=request.array,
        warn=warn,
        requeue=int(requeue) if requeue else None,
    )


def _job_ids(flag: str, texts: Sequence[str]) -> tuple[str, ...]:
    ids = (each for text in texts for each in re.split("[,:]", text))
    return tuple(checked(flag, each, r"[0-9]+(_[0-9]+)?", "give a job's id") for each in ids)


def _warning(text: str) -> int:
    advice = f"give the seconds before the time limit, from 1 to {_LONGEST_WARNING}, or write it as 5m"
    checked("--warn", text, "0*[1-9][0-9]{0,5}[smh]?", advice)
    if (seconds := parse_duration(f"{text}s" if text.isdecimal() else text)) > _LONGEST_WARNING:
        raise InputError(f"--warn cannot be {text!r}", advice)
    return seconds


def _sbatch_option(text: str) -> tuple[str, str]:
    text = checked("--sbatch", text).strip()
    found = re.fullmatch(r"(-[A-Za-z]) *(.*)", text) or re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:(?:=| +)(.*))?", text)
    if not found:
        raise InputError(f"--sbatch cannot be {text!r}", "give one option of sbatch, as in --sbatch=--exclusive")
    name, value = found[1] if found[1].startswith("-") else f"--{found[1]}", found[2] or ""
    if ours := "--gpus and --gpu-type" if name == "--gres" and value.startswith("gpu") else OUR_FLAGS.get(name):
        raise InputError(f"the script depends on {name}, so it cannot be passed through", f"use {ours}")
    return name, value
