"""Whether traffic between nodes can use the fast network. NCCL falls back to TCP without a word."""

from __future__ import annotations

from typing import Any, Iterator

from .case import Case, Finding

_FALLS_BACK = "so traffic between nodes falls back to TCP"
_FABRIC_PARTS = {"plugin": "NCCL's plugin aws-ofi-nccl", "libfabric": "libfabric", "libcxi": "libcxi"}
_FROM_THE_SITE = "these must be the site's own: name their modules and folders under `network` in its profile"
_ENOUGH_LOCKED_MEMORY = 1 << 30


def judge(case: Case) -> Iterator[Finding]:
    around = case["environment"]
    if not (case.vendor or "mpi4py" in around["packages"]):  # gloo knows only TCP
        return
    if around.get("slingshot"):
        missing = _missing(around, "plugin", "libfabric", "libcxi")
        if missing:
            yield Finding("slingshot-unused", "warning", f"this node has Slingshot, but {missing}", _FROM_THE_SITE)
    elif around.get("efa"):
        missing = _missing(around, "plugin", "libfabric")
        if missing:
            yield Finding("efa-unused", "warning", f"this node has EFA, but {missing}", _FROM_THE_SITE)
    elif around["infiniband"]:
        yield from _infiniband(around, in_a_job=bool(case["job"]))


def _missing(around: dict[str, Any], *needed: str) -> str:
    parts = ", ".join(_FABRIC_PARTS[part] for part in needed if not around["fabric"][part])
    return parts and f"the environment lacks {parts}, {_FALLS_BACK}"


def _infiniband(around: dict[str, Any], *, in_a_job: bool) -> Iterator[Finding]:
    if not around["verbs"]:
        lack, fix = "the environment lacks libibverbs", "torchkiln add --conda rdma-core, or add it to the base"
    elif not around.get("verbs_files", True):
        lack, fix = "/dev/infiniband is not here", "bind it, and leave out --contain"
    elif around.get("verbs_devices") == 0:
        lack, fix = "libibverbs has no provider for its adapter", "use one rdma-core whole, not parts of the host's"
    elif in_a_job and 0 <= around.get("locked_memory", -1) < _ENOUGH_LOCKED_MEMORY:
        message = f"this job may lock only {around['locked_memory'] >> 10} KiB of memory, too little for InfiniBand"
        yield Finding("locked-memory-low", "warning", message, "run `ulimit -l unlimited` before you submit")
        return
    else:
        return
    yield Finding("infiniband-unused", "warning", f"this node has InfiniBand, but {lack}, {_FALLS_BACK}", fix)
