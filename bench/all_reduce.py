"""Timing an all-reduce, within a node or across several, and finding out which transport carried it."""

from __future__ import annotations

import os
import re
import tempfile
from datetime import timedelta
from time import perf_counter
from typing import Any, Sequence

from . import children, precisions
from .errors import BenchError

_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}


def measure(devices: Sequence[str], nodes: int, seconds: float) -> tuple[list[dict[str, Any]], list[str]]:
    """Time an all-reduce with a rank on each device, and return its rows and warnings. Every node calls this."""
    with tempfile.TemporaryDirectory() as folder:
        # A file needs neither a free port nor a host name that resolves.
        meeting, first = _place_in_the_job(len(devices)) if nodes > 1 else (f"file://{folder}/meeting", 0)
        common = {"ranks": len(devices) * nodes, "nodes": nodes, "meeting": meeting}
        each = [{**common, "device": device, "rank": first + number} for number, device in enumerate(devices)]
        answers = children.ask_together("all-reduce", each, seconds)
    warnings = [f"the all-reduce failed: {told['ended']}" for told, _ in answers if "ended" in told][:1]
    told, printed = answers[0]
    channels = sorted(set(re.findall(r"NCCL INFO .* via (\w+(?:/[A-Za-z]+)?)", printed)))
    rows = []
    for row in told.get("rows", ()):
        used = transport(row["setting"], "".join(printed for _, printed in answers), nodes)
        rows.append({**row, "setting": " ".join([row["setting"], *channels]), "transport": used})
        if nodes > 1 and row["setting"] == "nccl" and used.startswith("TCP"):
            warnings.append("NCCL used TCP between the nodes, which can cost a factor of ten; see torchkiln-doctor")
    return rows, warnings


def _place_in_the_job(ranks_here: int) -> tuple[str, int]:
    """Return the address where the ranks meet, and this node's first rank."""
    try:
        address = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        return address, int(os.environ["SLURM_NODEID"]) * ranks_here
    except KeyError as error:
        hint = "start one task on each node with srun, as `torchkiln bench --nodes 2` does"
        raise BenchError(f"--nodes needs the variable {error.args[0]}", hint) from error


def transport(backend: str, printed: str, nodes: int) -> str:
    """Return what carried the data, going by the lines that NCCL_DEBUG=INFO prints."""
    if backend == "gloo":
        return "TCP"
    if nodes == 1:  # NCCL names a network here too, and does not use it
        return "within the node"
    network = re.search(r"Using network (.*\S)", printed)
    provider = re.search(r"Selected provider is ([\w;]+)", printed, re.IGNORECASE)
    direct = ", GPUDirect" if "/GDRDMA" in printed else ""
    if not network:
        return "unknown"
    if provider and re.search("Libfabric|OFI", network.group(1)):
        name = provider.group(1)
        return f"TCP (libfabric {name})" if name.startswith(("tcp", "sockets")) else f"libfabric {name}{direct}"
    return {"Socket": "TCP", "IB": "InfiniBand"}.get(network.group(1), network.group(1)) + direct


def one_rank(tell: children.Tell, device: str, rank: int, ranks: int, nodes: int, meeting: str) -> None:
    if nodes == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ["NCCL_DEBUG"] = "INFO"  # it then names its transport
    os.environ.pop("NCCL_DEBUG_FILE", None)
    import torch
    import torch.distributed as group

    if not group.is_available():
        return
    kind = device.partition(":")[0]
    if kind == "cuda":
        torch.cuda.set_device(device)
    backend, size = "nccl" if kind == "cuda" else "gloo", _BYTES[kind]
    group.init_process_group(backend, meeting, timedelta(minutes=2 * min(nodes, 2)), world_size=ranks, rank=rank)
    values = torch.full((size // 4,), rank + 1.0, device=device)
    group.all_reduce(values)
    error = float((values / sum(range(1, ranks + 1)) - 1).abs().max())
    values.zero_()
    samples = []
    for _ in range(8):  # every rank must make the same number of calls
        start = perf_counter()
        for _ in range(5):
            group.all_reduce(values)
        values[0].item()
        samples.append((perf_counter() - start) / 5)
    group.barrier()
    place = f"{ranks} x {kind}" + (f" on {nodes} nodes" if nodes > 1 else "")
    row = {"workload": "all_reduce", "precision": "fp32", "size": size, "device": place, "ranks": ranks, "nodes": nodes}
    row.update(bytes=size, setting=backend, error=error, tolerance=precisions.FP32.tolerance)
    tell("rows", [{**row, "samples_s": samples[1:]}])
