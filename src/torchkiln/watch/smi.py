"""Reading what nvidia-smi, amd-smi and rocm-smi print. cluster/watch.sh runs them, outside the image."""

from __future__ import annotations

import csv
import re

from .record import Gpu

_MIB = 1 << 20
_SMALLEST_CONTEXT = 32 * _MIB
# nvidia-smi prints no heading, and these are the fields that it is asked for.
_NVIDIA = ["index", "utilization.gpu", "uuid", "power.draw", "power.limit", "memory.used", "memory.total"]
_COLUMNS = {
    "use": r"utilization\.gpu|gfx_activity|gfx_usage|GPU use \(%\)",
    "watts": r"power\.draw|(average_|current_)?socket_power|(Average|Current Socket) Graphics Package Power \(W\)",
    "most_watts": r"power\.limit|(ppt0_)?max_power(_limit)?|Max Graphics Package Power \(W\)",
    "memory": r"memory\.used|used_vram|VRAM Total Used Memory \(B\)",
    "total_memory": r"memory\.total|total_vram|VRAM Total Memory \(B\)",
}


def own_gpus(text: str, mask: str, allotted: str = "") -> dict[str, Gpu]:
    """Return the GPUs that a mask such as CUDA_VISIBLE_DEVICES leaves, by their index in the tool's listing.

    `allotted` has Slurm's numbers for the job's GPUs. Where a control group hides the others, the mask counts from 0,
    but AMD's tools may still list the whole node.
    """
    rows, wanted, ours = _rows(text), mask.split(","), allotted.split(",")
    if allotted and len(rows) > len(ours) and not set(wanted) <= set(ours):
        wanted = [ours[int(name)] if name.isdecimal() and int(name) < len(ours) else name for name in wanted]
    gpus = {}
    for index, row in rows.items():
        by_uuid = any(name.startswith("GPU-") and row.get("uuid", "").startswith(name) for name in wanted)
        figures = _figures(row)
        # The use is a mean over the last moments, which may have been another job's. No kernel runs without a context.
        if "uuid" in row and "use" in figures and figures.get("memory", _SMALLEST_CONTEXT) < _SMALLEST_CONTEXT:
            figures["use"] = 0
        if "use" in figures and (not mask or index in wanted or by_uuid):  # with MIG, the use is not available
            gpus[index] = Gpu(peak=figures["use"], **figures)
    return gpus


def _rows(text: str) -> dict[str, dict[str, str]]:
    """Return each GPU's cells by their column. amd-smi needs two tables, of which the first has the last word."""
    heading = _NVIDIA
    rows: dict[str, dict[str, str]] = {}
    without_lists = re.sub(r"\[[^][]*,[^][]*\]", "N/A", text)  # amd-smi has a cell for all video engines
    for cells in csv.reader(without_lists.splitlines(), skipinitialspace=True):
        index = re.fullmatch(r"(?:card)?(\d+)", cells[0].strip()) if cells else None
        if index:
            rows[index[1]] = {**dict(zip(heading, cells)), **rows.get(index[1], {})}
        elif cells and cells[0] in ("gpu", "device"):
            heading = [cell.strip() for cell in cells]
    return rows


def _figures(row: dict[str, str]) -> dict[str, float]:
    figures = {}
    for name, pattern in _COLUMNS.items():
        for column in (column for column in row if re.fullmatch(pattern, column)):
            number = re.match(r"\d+(\.\d+)?", row[column])
            if number:
                figures[name] = float(number[0]) * (_MIB if "memory" in name and "(B)" not in column else 1)
    return figures
