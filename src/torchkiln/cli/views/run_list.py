"""The list of all runs. It may have thousands of lines, so it loads little, and draws no table."""

import shlex
from datetime import datetime

from torchkiln.cli.terminal import show, show_json
from torchkiln.project.model import Project
from torchkiln.runs.catalog import run_ids, summaries


def show_all_runs(project: Project, *, json: bool) -> None:
    folder = project.settings.runs_dir
    listed = summaries(folder, run_ids(folder), project.reporter)
    if json:
        show_json({"runs": listed})
    elif listed:
        rows = [("run", "started", "state", "job", "command")]
        for run in listed:
            command = printable(shlex.join(run["command"]))
            rows.append((run["id"], local_time(run["created"]), run["state"], run["job"] or "", command))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        show("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))
    else:
        show("no run has been recorded here; `torchkiln submit` and `torchkiln run --record` record theirs")


def local_time(text: str) -> str:
    return datetime.fromisoformat(text).astimezone().isoformat(" ")[: len("2000-01-01 00:00")]


def printable(text: str) -> str:
    """Return text on one line, with a question mark for each byte that is no character."""
    return text.replace("\n", " ").encode(errors="replace").decode()
