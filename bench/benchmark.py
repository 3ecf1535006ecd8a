"""Sampling in several fresh processes, into one result."""

from __future__ import annotations

import os
import platform
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from time import monotonic
from typing import Any, Sequence

from . import all_reduce, children, facts, findings, measurements, probe, reference
from .errors import BenchError, DeviceError, UserCodeError
from .turns import Turns

FORMAT = 1
_FEWEST_PROCESSES, _MOST_PROCESSES, _SECONDS_IN_ALL = 4, 8, 25
_PROCESSES_IN_TURNS = 5


@dataclass(frozen=True)
class Options:
    device: str
    gpu_ids: Sequence[int]
    threads: int
    processes: int
    """0 leaves it to the time that they take."""
    ranks: int
    """The processes of an all-reduce on the CPU."""
    turns: str
    """A folder shared with the other benchmarks to take turns with."""
    time_limit: float
    steps: Sequence[str] = ()
    """The user's own functions, each as module:function."""
    nodes: int = 1


def run(options: Options) -> dict[str, Any] | None:
    """Time every workload, and return the result. Of several nodes, only the first has one."""
    with Turns(options.turns):
        known = probe.without_torch(options.device)
    across, warnings = _across_nodes(options, known) if options.nodes > 1 else ([], [])
    if options.nodes > 1 and os.environ["SLURM_NODEID"] != "0":
        return None
    rows: list[dict[str, Any]] = []
    spent: list[float] = []
    machine: list[list[float]] = []
    # Those that take turns must agree on the number.
    while _wants_more(options.processes or _PROCESSES_IN_TURNS * bool(options.turns), spent):
        start = monotonic()
        known.update(_sample(options, known, check=not spent))
        known["rows"] += [_step_row(options, known["devices"][0]["id"], target) for target in options.steps]
        with Turns(options.turns):
            machine.append(known["reference"] + reference.sample(known["threads"]))
        spent.append(monotonic() - start)
        rows += [*known["rows"], _import_row(known["import_s"])]
        if options.nodes == 1 and not warnings:  # an all-reduce that failed once would hang again
            rows += _all_reduce(options, [each["id"] for each in known["devices"]], warnings)
    return {**_result(known, rows + across, warnings), "reference": reference.describe(known["threads"], machine)}


def _wants_more(asked: int, spent: list[float]) -> bool:
    if asked or len(spent) < _FEWEST_PROCESSES:
        return len(spent) < (asked or _FEWEST_PROCESSES)
    return len(spent) < _MOST_PROCESSES and sum(spent) + spent[-1] < _SECONDS_IN_ALL


def _sample(options: Options, known: dict[str, Any], *, check: bool) -> dict[str, Any]:
    arguments = {key: getattr(options, key) for key in ("device", "gpu_ids", "threads", "turns")}
    told = children.ask("sample", {**arguments, "check": check, "quick": options.processes == 1}, options.time_limit)
    if not told.get("rows"):
        cause = findings.judge({**known, **told})[0]
        raise DeviceError(cause.message, cause.fix)
    return told


def _step_row(options: Options, device: str, target: str) -> dict[str, Any]:
    arguments = {"target": target, "device": device, "threads": options.threads, "turns": options.turns}
    told = children.ask("step", arguments, options.time_limit)
    if "refused" in told:
        raise BenchError(*told["refused"])
    if "rows" not in told:
        hint = "it must do one step when it is called with no argument, or with `device` alone"
        raise UserCodeError(f"{target} fails: {told.get('ended', 'it exited')}", hint)
    return dict(told["rows"][0])


def _import_row(seconds: float) -> dict[str, Any]:
    return {"workload": "import", "precision": "", "size": 0, "device": "host", "samples_s": [seconds]}


def _all_reduce(options: Options, devices: list[str], warnings: list[str]) -> list[dict[str, Any]]:
    ranks = devices * options.ranks if devices == ["cpu"] else devices
    if len(ranks) < 2:
        return []
    with Turns(options.turns):
        rows, more = all_reduce.measure(ranks, 1, options.time_limit)
    warnings += more
    return rows


def _across_nodes(options: Options, known: dict[str, Any]) -> tuple[list[dict[str, Any]], list[str]]:
    told = children.ask("torch", {"device": options.device}, options.time_limit)
    found = [each["id"] for each in told.get("devices") or () if not each.get("failure")]
    if not found:
        cause = findings.judge({**known, **told})[0]
        raise DeviceError(cause.message, cause.fix)
    devices = found * options.ranks if found == ["cpu"] else [f"cuda:{n}" for n in options.gpu_ids] or found
    rows, warnings = all_reduce.measure(devices, options.nodes, options.time_limit)
    if not rows:
        hint = "if the nodes have several networks, name the right one in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME"
        raise DeviceError("".join(warnings) or "this torch has no torch.distributed", hint)
    return rows, warnings


def _result(known: dict[str, Any], rows: list[dict[str, Any]], warnings: list[str]) -> dict[str, Any]:
    manifest = facts.manifest()
    names = {each["id"]: each["name"] for each in known["devices"]}
    joined = measurements.join(rows, names)
    on_gpu = known["devices"][0]["type"] == "cuda"
    return {
        "format": FORMAT,
        "created": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        "build": {key: manifest[key] for key in ("name", "id", "kind", "variant")} if manifest else None,
        "torch": known["torch"],
        "python": platform.python_version(),
        "host": known["host"],
        "driver": known["amd" if known["torch"]["hip"] else "nvidia"]["driver"] if on_gpu else None,
        "devices": [{key: value for key, value in each.items() if key != "failure"} for each in known["devices"]],
        "no_gpu": known.get("no_gpu"),
        "threads": known["threads"],
        "measurements": joined,
        "warnings": [*warnings, *measurements.warnings(joined, names)],
        "findings": [asdict(finding) for finding in findings.judge(known)],
        "packages": manifest.get("packages") or known["environment"]["packages"],
    }
