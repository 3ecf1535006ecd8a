"""Reading the options that say what a job needs."""

import re
from collections.abc import Sequence

from torchkiln.cluster.allocation import OUR_FLAGS, ResourceRequest
from torchkiln.durations import ADVICE, parse_duration
from torchkiln.errors import InputError
from torchkiln.request import AllocationRequest, checked


def parse_resources(request: AllocationRequest, nodes: str = "", after: Sequence[str] = ()) -> ResourceRequest:
    gpus, time, mem = request.gpus, request.time, request.mem
    try:
        seconds = parse_duration(time) if time else 0
    except ValueError as error:
        raise InputError(f"--time cannot be {time!r}", ADVICE) from error
    ids = [each for text in after for each in re.split("[,:]", text)]
    return ResourceRequest(
        gpus=int(checked("--gpus", gpus, "[0-9]{1,4}", "give the number of GPUs on each node")) if gpus else None,
        gpu_type=checked("--gpu-type", request.gpu_type, r"[\w.+-]*", "give Slurm's name for it, as in a100"),
        nodes=int(checked("--nodes", nodes or "1", "[1-9][0-9]{0,4}", "give a number")),
        seconds=seconds,
        mem=checked("--mem", mem.upper(), r"([0-9]+([KMGT]B?)?)?", "write it as 32G").removesuffix("B"),
        cpus=int(checked("--cpus", request.cpus, "([1-9][0-9]{0,3})?", "give the number of cores on each node") or 0),
        account=checked("--account", request.account),
        partition=checked("--partition", request.partition),
        after=tuple(checked("--after", each, r"[0-9]+(_[0-9]+)?", "give a job's id") for each in ids),
        extra=tuple(map(_sbatch_option, request.sbatch)),
    )


def _sbatch_option(text: str) -> tuple[str, str]:
    text = checked("--sbatch", text).strip()
    found = re.fullmatch(r"(-[A-Za-z]) *(.*)", text) or re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:(?:=| +)(.*))?", text)
    if not found:
        raise InputError(f"--sbatch cannot be {text!r}", "give one option of sbatch, as in --sbatch=--qos=high")
    name, value = found[1] if found[1].startswith("-") else f"--{found[1]}", found[2] or ""
    if ours := "--gpus and --gpu-type" if name == "--gres" and value.startswith("gpu") else OUR_FLAGS.get(name):
        raise InputError(f"the script depends on {name}, so it cannot be passed through", f"use {ours}")
    return name, value
