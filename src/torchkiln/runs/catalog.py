"""Finding runs among the records. This reads thousands of files at each call, so it does not validate them."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torchkiln.runs.outcome import SUFFIX, read_outcome
from torchkiln.system.errors import InputError
from torchkiln.system.reporter import Reporter

_SHORTEST_PREFIX, _MOST_NAMED = 4, 5


def record_id(run: str) -> str:
    """Return the id of a run's record. Each task of an array, and each use of a saved script, adds to that id."""
    return run.partition("_")[0]


def run_ids(folder: Path) -> list[str]:
    """Return the id of each run that has started, and of each record that has no such run yet."""
    names = os.listdir(folder) if folder.is_dir() else []  # noqa: PTH208
    records = {name.removesuffix(".json") for name in names if name.endswith(".json")}
    outcomes = (name.removesuffix(SUFFIX) for name in names if name.endswith(SUFFIX))
    started = [run for run in outcomes if record_id(run) in records]
    return [*started, *(records - set(map(record_id, started)))]


def summaries(folder: Path, runs: Iterable[str], reporter: Reporter) -> list[dict[str, Any]]:
    """Return the main facts of each run, the oldest first."""
    found = []
    for run in runs:
        try:
            with open(f"{folder}/{record_id(run)}.json", "rb") as file:  # noqa: PTH123
                record = json.loads(file.read())
            outcome = read_outcome(f"{folder}/{run}{SUFFIX}", with_outputs=False)
            command = ["sbatch", outcome.last("script")] if outcome.last("script") else record["command"]
            facts = {"id": run, "created": str(record["created"]), "command": list(map(str, command))}
            ending = {"state": outcome.state, "exit_code": outcome.exit_code}
            made_with = {"build": record["image"]["id"], "commit": record["code"]["commit"]}
            found.append(facts | ending | made_with | {"job": outcome.last("job") or record["job"] or None})
        except (OSError, ValueError, KeyError, TypeError, InputError):
            reporter.warn(f"skipped run {run}, whose record cannot be read; `torchkiln runs {run}` says why")
    return sorted(found, key=lambda each: (each["created"], len(each["id"]), each["id"]))


def runs_whose_outcome_has(folder: Path, text: str) -> Iterator[tuple[str, bytes]]:
    """Yield the id and the whole outcome of each run that has this text in it."""
    wanted = os.fsencode(text)
    for run in run_ids(folder):
        try:
            with open(f"{folder}/{run}{SUFFIX}", "rb", buffering=0) as file:  # noqa: PTH123
                if wanted in (content := file.read()):
                    yield run, content
        except FileNotFoundError:
            continue


def writers_of(folder: Path, digest: str) -> list[str]:
    """Return the runs that wrote a file with this sha256."""
    lines = (f"\nwrote {digest}".encode(), f"\nwrote \\{digest}".encode())
    return [run for run, content in runs_whose_outcome_has(folder, digest) if any(map(content.__contains__, lines))]


def resolve_id(folder: Path, word: str) -> str:
    """Return the run that a word names: by its id, by its job's id, or by the start of its id."""
    known = run_ids(folder)
    if word in known:
        return word
    found = _runs_of_job(folder, word) if word.replace("_", "").isdecimal() else []
    start, _, task = word.partition("_")
    if not found and len(start) >= _SHORTEST_PREFIX:
        found = [run for run in known if run.startswith(start) and task in ("", run.partition("_")[2])]
    if not found:
        raise InputError(f"there is no run or file {word!r}", "`torchkiln runs` lists the runs")
    if len(found) > 1:
        some = ", ".join(sorted(found)[:_MOST_NAMED]) + (" and more" if len(found) > _MOST_NAMED else "")
        raise InputError(f"{word!r} names {len(found)} runs", f"give one of them: {some}")
    return found[0]


def _runs_of_job(folder: Path, job: str) -> list[str]:
    lines = (f"\njob {job}\n".encode(), f"\njob {job}_".encode())
    with_number = runs_whose_outcome_has(folder, f"\njob {job}")
    started = [run for run, content in with_number if any(map(content.__contains__, lines))]
    return started or [each["id"] for each in summaries(folder, run_ids(folder), Reporter()) if each["job"] == job]
