"""Showing a job's logs, and following them while they grow."""

import codecs
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from torchkiln.cluster.jobs import Job
from torchkiln.cluster.slurm import Status, Tasks
from torchkiln.cluster.status import overall, statuses
from torchkiln.project.model import Project
from torchkiln.system.errors import ToolFailed
from torchkiln.system.files import CHUNK, read_chunks

# A controller serves the whole cluster, so it is asked less and less often.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.3, 15.0
_MOST_FAILED_QUERIES = 20


class LogReader:
    """Passes on what is new in some logs. Where there are several, a heading says which one a part is from."""

    def __init__(self, project: Project, logs: Mapping[int | None, Path], write: Callable[[str], object]) -> None:
        self.project, self.logs, self.write = project, logs, write
        self._positions = dict.fromkeys(logs, 0)
        self._decoders = {task: codecs.getincrementaldecoder("utf-8")(errors="replace") for task in logs}
        self._last: Path | None = None

    def skip_to_the_last(self, lines: int) -> None:
        for task, log in self.logs.items():
            with suppress(FileNotFoundError):
                self._positions[task] = _start_of_the_last(lines, log)

    def read(self, tasks: Iterable[int | None]) -> None:
        for task in tasks:
            log = self.logs[task]
            with suppress(FileNotFoundError):
                for chunk in read_chunks(log, self._positions[task]):
                    if len(self.logs) > 1 and log != self._last:
                        self.write(f"==> {self.project.label(log)} <==\n")
                    self._last = log
                    self._positions[task] += len(chunk)
                    self.write(self._decoders[task].decode(chunk))


def _start_of_the_last(lines: int, log: Path) -> int:
    """Return where a log's last lines begin. It is read from its end, since it may hold gigabytes."""
    position = log.stat().st_size
    if not lines:
        return position
    position -= 1  # a line break at the very end starts no line
    while position > 0:
        start = max(0, position - CHUNK)
        pieces = b"".join(read_chunks(log, start, position - start)).rsplit(b"\n", lines)
        if len(pieces) > lines:
            return start + len(pieces[0]) + 1
        lines, position = lines - len(pieces) + 1, start
    return 0


def follow(job: Job, reader: LogReader) -> Tasks:
    """Pass on the logs as they grow, through every requeue, until their tasks are over."""
    project, pause, next_question, failures = reader.project, _FIRST_PAUSE, 0.0, 0
    now: Tasks = dict.fromkeys(reader.logs, Status("PENDING"))
    while True:
        before = now
        if time.monotonic() >= next_question:
            try:
                found, failures = statuses(project, [job])[0], 0
                now = {task: found[task] for task in reader.logs}
            except ToolFailed:  # a busy controller does not end the job
                if (failures := failures + 1) > _MOST_FAILED_QUERIES:
                    raise
            if all(each.state == "PENDING" for each in now.values()) and (reason := next(iter(now.values())).reason):
                project.reporter.note(f"job {job.id} waits: {reason}")
            pause = min(pause * 1.15, _LONGEST_PAUSE)
            next_question = time.monotonic() + pause
        if overall(now).over:
            reader.read(now)
            return now
        # An array may have thousands of logs, of which few can have grown.
        reader.read(task for task, each in now.items() if each.state == "RUNNING" or each != before[task])
        time.sleep(_FIRST_PAUSE)
