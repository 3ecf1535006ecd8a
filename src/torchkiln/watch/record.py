"""What the watcher of one task keeps. A task is one start of the job's command, with all of its processes."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, List, Sequence, Tuple

FORMAT = 1
MOST_SPANS = 200
STOP_NOTE = "stopped"
"""This file, beside the records, says why --stop-if-idle has ended their tasks."""

Frame = Tuple[str, int, str]
Stack = List[Frame]
"""Each frame is a file, a line and a function. The innermost comes last."""


@dataclass
class Gpu:
    """One GPU at one moment, or over a span. A figure that the vendor's tool does not give is 0."""

    use: float
    """This is the share of the time in which some kernel ran, in percent."""
    peak: float
    watts: float = 0
    most_watts: float = 0
    memory: float = 0
    total_memory: float = 0

    @property
    def spins(self) -> bool:
        """Say whether it counts as busy but draws next to no power, as when a kernel only waits for another rank."""
        return self.use >= 80 and 0 < self.watts < 0.3 * self.most_watts

    @property
    def is_used(self) -> bool:
        return self.peak > 0 or self.watts > 0.5 * self.most_watts > 0


@dataclass
class Span:
    """A stretch of the time line."""

    start: float
    seconds: float
    cpu_seconds: float = 0
    memory: float = 0
    activities: dict[str, float] = field(default_factory=dict)
    """The main threads of the task's ranks spent these seconds on each activity."""
    gpus: dict[str, Gpu] = field(default_factory=dict)
    reads: int = 0
    """The task's processes made so many calls to read, which gave them `read_bytes`."""
    read_bytes: int = 0

    def share(self, *activities: str) -> float:
        return sum(self.activities.get(name, 0) for name in activities) / (sum(self.activities.values()) or 1)


@dataclass
class Rank:
    number: int
    stack: Stack
    activity: str
    seconds: dict[str, float]
    workers: int = -1
    """The DataLoader that it last waited for has this many workers."""
    trains: bool = False
    ended: bool = False


@dataclass
class Standstill:
    """A time in which no rank left its line, nothing was printed, read or written, and no GPU did real work."""

    start: float
    end: float
    cores: float
    """So many cores were busy all the same."""
    ranks: list[Rank]


@dataclass
class Task:
    node: str
    start: float
    seen: float
    cpus: int = 0
    """The job has this many on the node."""
    asked: dict[str, int] = field(default_factory=dict)
    """This has the user's own --mem in bytes, --cpus, and --time in seconds. What was left to the site is absent."""
    has_gpus: bool = False
    data: str = ""
    """This is "packed" under --data, and "staged" under --stage."""
    spans: list[Span] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    peak_memory: float = 0
    standstill: Standstill | None = None
    """This is the latest one."""
    longest_pause: float = 0
    """This is the longest standstill before that."""
    gpus_idle_since: float = 0
    terminated: float = 0
    """SIGTERM came at this time, if it did."""
    ended: bool = False
    format: int = FORMAT

    def add(self, span: Span) -> None:
        """Extend the time line. It grows coarser as the job goes on, and never longer than MOST_SPANS."""
        self.spans.append(span)
        if len(self.spans) > MOST_SPANS:
            pairs = range(MOST_SPANS - 1)
            n = min(pairs, key=lambda n: self.spans[n].seconds + self.spans[n + 1].seconds)
            self.spans[n : n + 2] = [joined(self.spans[n : n + 2])]


def joined(spans: Sequence[Span]) -> Span:
    """Return one span that sums up several."""
    whole = Span(spans[0].start, sum(span.seconds for span in spans), sum(span.cpu_seconds for span in spans))
    whole.memory = max(span.memory for span in spans)
    whole.reads, whole.read_bytes = sum(span.reads for span in spans), sum(span.read_bytes for span in spans)
    for span in spans:
        for name, seconds in span.activities.items():
            whole.activities[name] = whole.activities.get(name, 0) + seconds
    for name in dict.fromkeys(name for span in spans for name in span.gpus):
        parts = [(span.gpus[name], span.seconds) for span in spans if name in span.gpus]
        total = sum(seconds for _, seconds in parts) or 1
        whole.gpus[name] = Gpu(
            use=sum(gpu.use * seconds for gpu, seconds in parts) / total,
            peak=max(gpu.peak for gpu, _ in parts),
            watts=sum(gpu.watts * seconds for gpu, seconds in parts) / total,
            most_watts=max(gpu.most_watts for gpu, _ in parts),
            memory=max(gpu.memory for gpu, _ in parts),
            total_memory=max(gpu.total_memory for gpu, _ in parts),
        )
    return whole


def replace_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.part")
    draft.write_text(text, encoding="utf-8", errors="replace")
    draft.replace(path)


def write_task(path: Path, task: Task) -> None:
    replace_text(path, json.dumps(task, default=vars, separators=(",", ":")))


def read_tasks(folder: Path) -> list[Task]:
    """Return the records in a folder. One that is damaged or of a newer format is left out."""
    tasks = []
    for path in sorted(folder.glob("*.json")):
        with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
            data = json.loads(path.read_bytes())
            if data["format"] <= FORMAT:
                tasks.append(_task(data))
    return tasks


def _task(data: dict[str, Any]) -> Task:
    def ranks(entries: list[dict[str, Any]]) -> list[Rank]:
        return [Rank(**{**entry, "stack": list(map(tuple, entry["stack"]))}) for entry in entries]

    task, still = Task(**data), data["standstill"]
    task.ranks = ranks(data["ranks"])
    task.standstill = still and Standstill(**{**still, "ranks": ranks(still["ranks"])})
    task.spans = [
        Span(**{**span, "gpus": {name: Gpu(**gpu) for name, gpu in span["gpus"].items()}}) for span in data["spans"]
    ]
    return task
