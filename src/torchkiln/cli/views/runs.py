"""Showing one run, and what differs between two."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import groupby
from typing import Any

from torchkiln.cli.terminal import show, show_fields, show_json
from torchkiln.cli.views.run_list import local_time, printable
from torchkiln.project.model import Project
from torchkiln.runs.builds import manifest_of
from torchkiln.runs.differences import FACTS, changed_lines, differences
from torchkiln.runs.store import Run, Store
from torchkiln.system.durations import format_duration
from torchkiln.workflows.runs import NoSuchRun, one_run, runs_named

_MOST_LINES = 20


def show_runs(project: Project, word: str, *, json: bool) -> None:
    try:
        found = list(map(Store(project.settings.runs_dir).load, runs_named(project, word)[0]))
    except NoSuchRun:
        if json:
            show_json({"runs": []})
        raise
    if json:
        show_json({"runs": list(map(facts_of, found))})
    else:
        for run in found:
            show_run(run)


def show_run(run: Run) -> None:
    show(f"run {run.id}")
    show_fields((name, "\n".join(map(printable, text.split("\n")))) for name, text in _fields(run) if text)


def facts_of(run: Run) -> dict[str, Any]:
    record, outcome = run.record, run.outcome
    return {
        "id": run.id,
        "created": record.created.isoformat(),
        "command": run.command,
        "folder": record.workdir,
        "state": outcome.state,
        "exit_code": outcome.exit_code,
        "seconds": outcome.seconds,
        "job": outcome.last("job") or record.job or None,
        "build": record.image.id,
        "image": record.image.path,
        "commit": record.code.commit,
        "clean": record.code.clean,
        "extras": [package.model_dump() for package in record.extras],
        **{kind: FACTS[kind](run) for kind in ("inputs", "outputs", "models", "resources", "hardware")},
        "variables": run.variables,
        "packages": manifest.packages if (manifest := manifest_of(run)) else {},
    }


def show_differences(project: Project, first: str, second: str, *, json: bool) -> None:
    a, b = (Store(project.settings.runs_dir).load(one_run(project, word)[0]) for word in (first, second))
    found = list(differences(a, b))
    if json:
        show_json({"runs": [facts_of(a), facts_of(b)], "same": not found, "differences": list(map(asdict, found))})
        return
    show(f"from run {a.id} to run {b.id}" + ("" if found else ", nothing differs"))
    for kind, group in groupby(found, key=lambda each: each.kind):
        lines = []
        for each in group:
            lines.append(f"{each.name}: {each.change}")
            lines += (f"  {line}" for line in (changed_lines(a, b, each.name)[:_MOST_LINES] if kind == "code" else ()))
        show_fields([(kind, "\n".join(map(printable, lines)))])


def _fields(run: Run) -> Iterator[tuple[str, str]]:
    record, outcome, manifest = run.record, run.outcome, manifest_of(run)
    yield "command", shlex.join(run.command) + (f" (in {record.workdir})" if record.workdir != "." else "")
    ending = [outcome.state, f"exit code {outcome.exit_code}" if outcome.exit_code else ""]
    ending += [f"after {format_duration(outcome.seconds)}" if outcome.seconds else ""]
    yield "outcome", ", ".join(filter(None, ending))
    yield "recorded", local_time(record.created.isoformat())
    asked = " ".join(f"{name}={value}" for name, value in FACTS["resources"](run).items())
    yield "job", f"{outcome.last('job') or record.job} {asked}".strip()
    commit = (
        f"commit {record.code.commit[:12]}{'' if record.code.clean else ' with changes'}" if record.code.commit else ""
    )
    stored = f"{len(run.store.tree(record.code.tree).files)} files stored"
    yield "code", ", ".join(filter(None, (commit, stored)))
    yield "image", record.image.path + (f", torch {manifest.torch}, Python {manifest.python}" if manifest else "")
    yield "with", "\n".join(f"{each.name} {each.version}, sha256 {each.sha256}" for each in record.extras)
    yield "variables", "\n".join(f"{name}={value}" for name, value in run.variables.items())
    yield "hardware", ", ".join(f"{name} {value}" for name, value in run.hardware.items() if value)
    for kind in ("models", "inputs", "outputs"):
        yield kind, _digests(FACTS[kind](run))


def _digests(files: Mapping[str, str]) -> str:
    lines = [f"{digest[:12]}  {name}" for name, digest in files.items()]
    more = [f"and {len(lines) - _MOST_LINES} more; --json has all"] if len(lines) > _MOST_LINES else []
    return "\n".join(lines[:_MOST_LINES] + more)
