"""All that is known of one run of a job, and the form of a finding."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..record import STOP_NOTE, Rank, Task, read_tasks

_TAIL_BYTES = 1 << 20


@dataclass
class Finding:
    id: str
    summary: str
    evidence: list[str]
    advice: str
    details: dict[str, object] = field(default_factory=dict)
    """These are the same facts for a program to read."""
    cause: str = ""
    """This tells findings with the same id apart when an array is summed up."""

    def as_json(self) -> dict[str, object]:
        return {
            "id": self.id,
            "summary": self.summary,
            "evidence": self.evidence,
            "advice": self.advice,
            **self.details,
        }


@dataclass
class Case:
    state: str
    """This is Slurm's word, such as RUNNING or TIMEOUT."""
    code: int | None
    tasks: list[Task]
    log: str = ""
    """This is the end of what the last run printed. It is read only for a job that has failed."""
    stopped: str = ""
    """--stop-if-idle has ended the job for this reason."""

    @property
    def running(self) -> bool:
        return self.state in ("RUNNING", "SUSPENDED")

    @property
    def failed(self) -> bool:
        """Say whether the program ended by itself, with an error."""
        return self.state in ("FAILED", "OUT_OF_MEMORY", "UNKNOWN") and not self.stopped

    @property
    def ranks(self) -> list[Rank]:
        return [rank for task in self.tasks for rank in task.ranks]

    @property
    def seconds(self) -> float:
        """Return for how long the program has been watched."""
        return max(task.seen for task in self.tasks) - min(task.start for task in self.tasks) if self.tasks else 0

    @property
    def nodes(self) -> list[list[Task]]:
        return [[task for task in self.tasks if task.node == node] for node in {task.node for task in self.tasks}]

    @property
    def peak_memory(self) -> float:
        """Return the most that the processes of one node held."""
        return max((sum(task.peak_memory for task in tasks) for tasks in self.nodes), default=0)


def read_case(state: str, code: int | None, samples: Path, log: Path) -> Case:
    case = Case(state, code, read_tasks(samples))
    with suppress(OSError):
        case.stopped = (samples / STOP_NOTE).read_text(errors="replace")
    if case.failed:
        case.log = re.split(r"(?m)^job \S+ (?:ended with exit code|was stopped:) ", last_run(log))[0]
    return case


def last_run(log: Path) -> str:
    """Return the end of a log, from where its last run starts."""
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        return re.split(r"(?m)^job \S+ starts run ", file.read().decode(errors="replace"))[-1]
    return ""
