"""ReadContext the options that say what a job needs."""

import re
from collections.abc import Sequence

from torchkiln.cluster.allocation import OUR_FLAGS, ResourceRequest
from torchkiln.durations import ADVICE, parse_duration
from torchkiln.errors import InputError


def parse_resources(
    *,
    gpus: str = "",
    gpu_type: str = "",
    nodes: str = "",
    time: str = "",
    mem: str = "",
    cpus: str = "",
    account: str = "",
    partition: str = "",
    after: Sequence[str] = (),
    sbatch: Sequence[str] = (),
) -> ResourceRequest:
    try:
        seconds = parse_duration(time) if time else 0
    except ValueError as error:
        raise InputError(f"--time cannot be {time!r}", ADVICE) from error
    ids = [each for text in after for each in re.split("[,:]", text)]
    return ResourceRequest(
        gpus=int(checked("--gpus", gpus, "[0-9]{1,4}", "give the number of GPUs on each node")) if gpus else None,
        gpu_type=checked("--gpu-type", gpu_type, r"[\w.+-]*", "give Slurm's name for it, as in a100"),
        nodes=int(checked("--nodes", nodes or "1", "[1-9][0-9]{0,4}", "give a number")),
        seconds=seconds,
        mem=checked("--mem", mem.upper(), r"([0-9]+([KMGT]B?)?)?", "write it as 32G").removesuffix("B"),
        cpus=int(checked("--cpus", cpus, "([1-9][0-9]{0,3})?", "give the number of cores on each node") or 0),
        account=_one_line("--account", account),
        partition=_one_line("--partition", partition),
        after=tuple(checked("--after", each, r"[0-9]+(_[0-9]+)?", "give a job's id") for each in ids),
        extra=tuple(map(_sbatch_option, sbatch)),
    )


def checked(flag: str, value: str, pattern: str, advice: str) -> str:
    if not re.fullmatch(pattern, _one_line(flag, value), re.ASCII):
        raise InputError(f"{flag} cannot be {value!r}", advice)
    return value


def _one_line(flag: str, value: str) -> str:
    if not value.isprintable():
        raise InputError(f"{flag} holds a line break or another control character: {value!r}", "write it on one line")
    return value


def _sbatch_option(text: str) -> tuple[str, str]:
    text = _one_line("--sbatch", text).strip()
    found = re.fullmatch(r"(-[A-Za-z]) *(.*)", text) or re.fullmatch(r"(?:--)?([a-z][a-z-]+)(?:(?:=| +)(.*))?", text)
    if not found:
        raise InputError(f"--sbatch cannot be {text!r}", "give one option of sbatch, as in --sbatch=--qos=high")
    name, value = found[1] if found[1].startswith("-") else f"--{found[1]}", found[2] or ""
    if ours := "--gpus and --gpu-type" if name == "--gres" and value.startswith("gpu") else OUR_FLAGS.get(name):
        raise InputError(f"the script depends on {name}, so it cannot be passed through", f"use {ours}")
    return name, value
