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

# torchkiln leaves this file in a results folder that it made.
_MARKER = ".torchkiln"


def result_text(result: dict[str, Any]) -> str:
    lines = [f"No GPU is in sight ({result['no_gpu']}): these are CPU timings."] if result["no_gpu"] else []
    lines.append(f"{describe_build(result['torch'])}, Python {result['python']}, on {result['host']['name']}")
    for device in result["devices"]:
        threads = f", {result['threads']} threads" if device["type"] == "cpu" else ""
        lines.append(f"{device['id']}: {device['name']}{threads}")
        for each in result["measurements"]:
            if each["device"] == device["id"]:
                error = "not a number" if each["relative_error"] is None else f"{each['relative_error']:.0e}"
                lines.append(
                    f"  {each['workload']:<9}{each['size']} x {each['size']} {each['precision']}"
                    f"{each['median_s'] * 1e3:10.2f} ms{each['tflops']:9.3f} TFLOP/s"
                    f"  {'correct' if each['correct'] else 'WRONG'} (error {error})"
                )
    return "\n".join(lines)


def findings_text(findings: Sequence[Finding]) -> str:
    return "\n".join(
        f"{each.level}: {each.message} [{each.id}]" + (f"\n  fix: {each.fix}" if each.fix else "") for each in findings
    )


def default_folder() -> str:
    """A project's results folder, when run from the project: `compare` then finds the result."""
    return "results/" if Path("results", _MARKER).is_file() and os.access("results", os.W_OK) else ""


def save(result: dict[str, Any], output: str) -> Path:
    path = Path(output)
    if output.endswith("/") or path.is_dir():
        build = result["build"] or {"name": "python", "id": "unlocked"}
        moment = re.sub(r"[-:.]|\+.*", "", result["created"])
        path /= f"{build['name']}-{build['id']}-{moment}-{result['host']['name']}.json"
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        hint = "name a writable place with --output; in a container it must be bound in"
        raise BenchError(f"cannot write {path}: {error.strerror}", hint) from error
    return path
