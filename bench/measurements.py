"""Joining what several processes measured. Pure functions."""

from __future__ import annotations

import math
from statistics import median
from typing import Any, Iterator, Sequence

from .hardware import peak_tflops

# Healthy GPUs of one model differ by a few percent.
_SLOW = 1.15


def join(rows: Sequence[dict[str, Any]], names: dict[str, str]) -> list[dict[str, Any]]:
    """Return one measurement for each workload, precision and device. `names` gives each device's model."""
    groups: dict[tuple[str, str, str], list[dict[str, Any]]] = {}
    for row in rows:
        groups.setdefault((row["workload"], row["precision"], row["device"]), []).append(row)
    return [_measurement(group, names.get(device, "")) for (_, _, device), group in groups.items()]


def _measurement(group: list[dict[str, Any]], model: str) -> dict[str, Any]:
    checked = group[0]
    # Free memory can change between processes, and the size with it.
    alike = [row for row in group if row["size"] == checked["size"]]
    samples = [seconds for row in alike for seconds in row["samples_s"]]
    middle, error = median(samples), checked.get("error")
    tflops = checked["flop"] / middle / 1e12 if "flop" in checked else None
    peak = peak_tflops(model, checked["precision"]) if tflops else None
    of_an_all_reduce = {key: value for key, value in checked.items() if key in ("ranks", "nodes", "transport")}
    if of_an_all_reduce:  # as NCCL's own tests define it, so that it can be held against a link's speed
        of_an_all_reduce["bus_gb_per_s"] = checked["bytes"] / middle / 1e9 * 2 * (1 - 1 / checked["ranks"])
    return {
        **{key: checked[key] for key in ("workload", "precision", "size", "device")},
        **of_an_all_reduce,
        "shrunk_from": checked.get("shrunk_from"),
        "setting": checked.get("setting"),
        "median_s": middle,
        "tflops": tflops,
        "gb_per_s": checked["bytes"] / middle / 1e9 if "bytes" in checked else None,
        "share_of_peak": tflops / peak if tflops and peak else None,
        "samples_s": samples,
        "samples_per_process": [len(row["samples_s"]) for row in alike],
        "sampled_at": [moment for row in alike for moment in row.get("sampled_at", ())],
        "reference_s": [reading for row in alike for reading in row.get("reference_s", ())],
        "handover_s": [row["handover_s"] for row in alike if row.get("handover_s")],
        "relative_error": error if error is not None and math.isfinite(error) else None,  # JSON has no NaN
        "correct": error is None or error < checked["tolerance"],
    }


def warnings(measurements: Sequence[dict[str, Any]], names: dict[str, str]) -> Iterator[str]:
    for device in dict.fromkeys(each["device"] for each in measurements if each["shrunk_from"]):
        yield f"{device} is short of memory, so sizes were shrunk to fit"
    for device, model in names.items():
        lag = _lag(measurements, device, [other for other in names if names[other] == model])
        if lag > _SLOW:
            yield f"{device} is slow: it takes {lag:.2f} times as long as the fastest {model} here"


def _lag(measurements: Sequence[dict[str, Any]], device: str, peers: list[str]) -> float:
    """Return the median, over the computing workloads, of this device's time over the best of its peers'."""
    times: dict[tuple[str, str, int], dict[str, float]] = {}
    for each in measurements:
        if each["tflops"] and each["device"] in peers:
            times.setdefault((each["workload"], each["precision"], each["size"]), {})[each["device"]] = each["median_s"]
    return median([row[device] / min(row.values()) for row in times.values() if device in row] or [1.0])
