"""The two things that a job's script asks of this package: to watch a task, and to give the verdict at the end."""

from __future__ import annotations

import os
import signal
import sys
from pathlib import Path

_SECONDS_FOR_A_VERDICT = 15


def watch(record: str, notes: str, log: str, *words: str) -> None:
    from .processes import Family
    from .watcher import Settings, Watcher

    given = dict(word.split("=", 1) for word in words)
    asked: dict[str, int] = {name: int(given[name]) for name in ("mem", "cpus", "time") if name in given}
    where = (Path(record), Path(notes), Path(log), given["node"], int(given["cores"] or 0))
    gpus = (given["readings"], given["mask"], given["allotted"])
    settings = Settings(*where, asked, *gpus, float(given.get("stop", 0)), given.get("data", ""))
    Watcher(settings, Family(int(given["supervisor"]), int(given["relay"]))).run()


def conclude(job: str, folder: str, log: str, *words: str) -> None:
    from .verdict import closing_lines

    signal.alarm(_SECONDS_FOR_A_VERDICT)
    state, _, code = Path(folder, "ending").read_text().strip().partition(" ")
    lines = closing_lines(job, state, int(code) if code else None, Path(folder), Path(log), "monitor=1" in words)
    sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode(errors="replace"))


def main() -> None:
    os.chdir("/")
    (watch if sys.argv[1] == "watch" else conclude)(*sys.argv[2:])
