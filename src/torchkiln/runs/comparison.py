"""Comparing the outputs of a replay with the run's. containers/compare_outputs/ looks inside those that differ."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.project.sites import find_site
from torchkiln.runs.sources import Source
from torchkiln.runs.workspace import Workspace
from torchkiln.runtime.describe import describe_run
from torchkiln.runtime.launch import launcher
from torchkiln.runtime.run_spec import Mount
from torchkiln.system.assets import CONTAINERS
from torchkiln.system.files import read_chunks, write_atomic
from torchkiln.system.text import brief

_LOGS = ("*.log", "events.out.tfevents.*")
_SUFFIXES = (".safetensors", ".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_FIRST_BYTES = (b"PK\x03\x04", b"\x93NUMPY", b"\x80")


@dataclass(frozen=True)
class Leniency:
    rtol: float = 0
    atol: float = 0
    ignore: Sequence[str] = ()


@dataclass(frozen=True)
class Finding:
    """What became of one output."""

    path: str
    state: Literal["same", "different", "missing", "new", "skipped"]
    remark: str = ""
    differences: list[dict[str, Any]] = field(default_factory=list)
    """Each has the `name` of a tensor or a value, `how` it differs, and for numbers the `largest` difference."""

    @property
    def is_a_mismatch(self) -> bool:
        return self.state not in ("same", "skipped")


def has_values(path: Path) -> bool:
    """Return whether a file is of a kind that is compared by its tensors or values, and not only by its digest."""
    return path.suffix.lower() in _SUFFIXES or b"".join(read_chunks(path, 0, 8)).startswith(_FIRST_BYTES)


def compare_outputs(source: Source, workspace: Workspace, leniency: Leniency) -> list[Finding]:
    """Return a finding for each file that either side wrote."""
    run, replayed, findings, to_open = source.run, workspace.outputs(), [], {}
    made_by_replays_of = cache(partial(_made_by_replays, source.project))
    for old, new in _paired(run.outputs, replayed):
        place, renamed = old or new, f"the replay wrote it as {new}" if old and new and old != new else ""
        if old and new and run.outputs[old] == replayed[new]:
            findings.append(Finding(place, "same", renamed))
        elif any(fnmatchcase(name, pattern) for pattern in leniency.ignore for name in (place, Path(place).name)):
            findings.append(Finding(place, "skipped", "--ignore"))
        elif place not in run.record.writes and any(fnmatchcase(Path(place).name, log) for log in _LOGS):
            findings.append(Finding(place, "skipped", "a log"))
        elif not new and (others := run.shared_outputs.get(old)):
            if maker := next((other for other in others if old in made_by_replays_of(other)), None):
                findings.append(Finding(place, "skipped", f"it is run {maker}'s, whose replay made it"))
            else:
                findings.append(Finding(place, "missing", f"listed by {brief(others)} too, which ran at the same time"))
        elif not (old and new):
            findings.append(Finding(place, "missing" if old else "new"))
        elif not has_values(workspace.path_of(new)):
            findings.append(Finding(place, "different", "its bytes differ"))
        elif original := source.original(old):
            to_open[place] = (original, workspace.path_of(new))
        else:
            findings.append(Finding(place, "different", "its bytes differ, and the original is gone or has changed"))
    reports = _look_inside(source.project, source.image(), list(to_open.values()), leniency) if to_open else []
    findings += map(_finding_of, to_open, reports)
    return sorted(findings, key=lambda finding: finding.path)


def _made_by_replays(project: Project, run: str) -> set[str]:
    return {place for workspace in Workspace.earlier_ones(project, run) for place in workspace.outputs()}


def _paired(original: Mapping[str, str], replayed: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield each output's two names, or "" for a side that lacks it. Programs put dates and job ids into names."""
    yield from ((place, place) for place in original if place in replayed)
    alike = defaultdict[str, tuple[list[str], list[str]]](lambda: ([], []))
    for side, places in enumerate((original.keys() - replayed.keys(), replayed.keys() - original.keys())):
        for place in sorted(places):
            alike[re.sub(r"\d+", "0", place)][side].append(place)
    for old, new in alike.values():
        if len(old) == len(new):
            yield from zip(old, new, strict=True)
        else:
            yield from (*((place, "") for place in old), *(("", place) for place in new))


def _look_inside(
    project: Project, image: Image, pairs: Sequence[tuple[Path, Path]], leniency: Leniency
) -> list[dict[str, Any]]:
    project = replace(project, settings=replace(project.settings, env={}, binds=()))
    program, files = CONTAINERS / "compare_outputs", [[path.resolve() for path in pair] for pair in pairs]
    with project.cache.scratch() as work, project.reporter.stage("Comparing the outputs"):
        task = {"pairs": files, "rtol": leniency.rtol, "atol": leniency.atol, "ignore": leniency.ignore}
        write_atomic(work / "task.json", json.dumps(task, default=str))
        folders = {work, *(path.parent for pair in files for path in pair)}
        outermost = (folder for folder in folders if not folders.intersection(folder.parents))
        # An installed torchkiln may lie in /usr, which the image has its own of.
        mounts = [Mount(source=str(program), target="/.torchkiln-compare"), *(Mount(source=str(f)) for f in outermost)]
        spec = describe_run(project, find_site(project), image).changed(gpu="cpu", mounts=tuple(mounts), project="")
        with launcher(project, spec) as found:
            done = found.capture(["python3", "-I", "-B", "/.torchkiln-compare", str(work / "task.json")])
    reports: list[dict[str, Any]] = json.loads(done.require("comparing the outputs").stdout.splitlines()[-1])
    return reports


def _finding_of(place: str, report: dict[str, Any]) -> Finding:
    if "unreadable" in report:
        return Finding(place, "different", f"its bytes differ, and it cannot be read: {report['unreadable']}")
    if report["differing"]:
        remark = f"{report['differing']} of {report['compared']} tensors and values"
        return Finding(place, "different", remark, report["differences"])
    return Finding(place, "same", "within the tolerance" if report["tolerated"] else "the same values in other bytes")
