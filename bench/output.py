"""Showing and saving a result."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any, Sequence

from .errors import BenchError
from .facts import describe_build
from .findings import Finding
from .hardware import device_title

# torchkiln leaves this file in a results folder that it made.
_MARKER = ".torchkiln"


def result_text(result: dict[str, Any]) -> str:
    lines = [f"No GPU is in sight ({result['no_gpu']}): these are CPU timings."] if result["no_gpu"] else []
    lines.append(f"{describe_build(result['torch'])}, Python {result['python']}, on {result['host']['name']}")
    names = {each["id"]: f": {device_title(each)}" for each in result["devices"]}
    for device in dict.fromkeys(each["device"] for each in result["measurements"]):
        lines.append(device + names.get(device, "") + (f", {result['threads']} threads" if device == "cpu" else ""))
        lines += [_line(each) for each in result["measurements"] if each["device"] == device]
    return "\n".join([*lines, *(f"warning: {text}" for text in result["warnings"])])


def _line(each: dict[str, Any]) -> str:
    size, rate = "", ""
    if each["tflops"]:
        size, rate = f"{each['size']} x {each['size']}", f"{each['tflops']:9.3f} TFLOP/s"
    elif each["gb_per_s"]:
        size, rate = f"{each['size'] >> 20} MiB", f"{each['gb_per_s']:9.3f} GB/s   "
    verdict = f"  {'correct' if each['correct'] else 'WRONG'}" if rate else ""
    peak = f", {each['share_of_peak']:.0%} of peak" if each["share_of_peak"] else ""
    bus = f", bus bandwidth {each['bus_gb_per_s']:.3f} GB/s ({each['transport']})" if each.get("transport") else ""
    timing = f"{each['median_s'] * 1e3:10.2f} ms{rate}"
    title = each["workload"].ljust(26 - len(size)) + size
    return f"  {title} {each['precision']:<4}{timing}{verdict}{peak}{bus}"


def findings_text(findings: Sequence[Finding]) -> str:
    return "\n".join(
        f"{each.level}: {each.message} [{each.id}]" + (f"\n  fix: {each.fix}" if each.fix else "") for each in findings
    )


def fit_text(found: dict[str, Any]) -> str:
    return f"use {found['recommended']}: the largest size that ran on {found['device']['name']} is {found['largest']}"


def default_folder() -> str:
    """Return the project's results folder when run from a project, so that `compare` finds the result."""
    return "results/" if Path("results", _MARKER).is_file() and os.access("results", os.W_OK) else ""


def save(result: dict[str, Any], output: str) -> Path:
    path = Path(output)
    if output.endswith("/") or path.is_dir():
        build = result["build"] or {"name": "python", "id": "unlocked"}
        moment = re.sub(r"[-:.]|\+.*", "", result["created"])
        path /= f"{build['name']}-{build['id']}-{moment}-{result['host']['name']}.json"
    write(path, json.dumps(result, indent=2) + "\n")
    return path


def write(path: Path, text: str) -> None:
    try:
        _write(path, text)
    except OSError as error:
        hint = "name a writable place with --output or --report; in a container it must be bound in"
        raise BenchError(f"cannot write {path}: {error.strerror}", hint) from error


def _write(path: Path, text: str) -> None:
    """Write to what the path names. A link is followed, and a pipe or a device gets the text directly."""
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")
        return
    target = path.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.part")
    draft.write_text(text, encoding="utf-8")
    draft.replace(target)
