"""The process that samples one task from inside the image, and keeps its record beside the logs."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import smi
from .processes import Family, Usage
from .ranks import Ranks
from .record import STOP_NOTE, Gpu, Span, Standstill, Task, read_tasks, replace_text, write_task

_TICK = 2.0
_FRESH_SECONDS = 45
_SHORTEST_STANDSTILL = 6
_IO_BYTES_PER_SECOND = 100_000
_IDLE_PERCENT = 5
_GRACE_SECONDS = 30
# The supervisor sends the first when the program has ended, and Slurm the second when it stops the job.
_SIGNALS = {signal.SIGALRM, signal.SIGTERM}


@dataclass
class Settings:
    record: Path
    notes: Path
    log: Path
    node: str
    cpus: int
    asked: dict[str, int]
    readings: str
    """The node keeps the latest output of the GPUs' tool in this file. Only one task on a node is told of it."""
    mask: str
    allotted: str
    stop_after: float
    data: str


class Watcher:
    def __init__(self, settings: Settings, family: Family) -> None:
        self.settings, now = settings, time.time()
        self.task = Task(
            settings.node,
            now,
            now,
            settings.cpus,
            settings.asked,
            bool(settings.mask),
            settings.data,
            gpus_idle_since=now,
        )
        self.family, self.ranks = family, Ranks(settings.notes, on_gpus=bool(settings.mask))
        self.usage, self.output = Usage(), 0
        self.moved, self.cpu_when_moved = now, 0.0
        self.saved = self.stopped = 0.0

    def run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        pause = _TICK / 4
        while not self.task.ended:
            came = signal.sigtimedwait(_SIGNALS, pause)
            number, pause = came.si_signo if came else 0, _TICK
            self.task.ended = number == signal.SIGALRM or os.getppid() != self.family.root
            if number == signal.SIGTERM:
                self.task.terminated = self.task.terminated or time.time()
            with suppress(OSError):  # a full disk may have room again later
                self.sample()
                # The folder is shared by all nodes, so a long job writes less often.
                if number or self.task.seen - self.saved > min(15, (self.task.seen - self.task.start) / 30):
                    self.save()
                if self.settings.stop_after and not self.task.ended:
                    self.stop_if_idle()

    def sample(self) -> None:
        task, before, now = self.task, self.usage, time.time()
        self.family.refresh()
        self.usage = usage = self.family.usage()
        span = Span(
            task.seen, max(0.001, now - task.seen), max(0, usage.cpu_seconds - before.cpu_seconds), usage.memory
        )
        span.activities = self.ranks.refresh(self.family.members, now)
        span.gpus = self.read_gpus(now)
        span.reads, span.read_bytes = max(0, usage.reads - before.reads), max(0, usage.read_bytes - before.read_bytes)
        task.seen, task.peak_memory = now, max(task.peak_memory, usage.peak_memory)
        task.ranks = list(self.ranks.known.values())
        task.add(span)
        used = [gpu for gpu in span.gpus.values() if gpu.use >= _IDLE_PERCENT]
        was_suspended = span.seconds > _FRESH_SECONDS
        if used or was_suspended or not span.gpus or span.share("saving", "importing") > 0.5:
            task.gpus_idle_since = now
        transfers = usage.io_bytes - before.io_bytes > _IO_BYTES_PER_SECOND * _TICK
        works = self.has_printed() or transfers or was_suspended or any(not gpu.spins for gpu in used)
        self.track_standstill(now if works else self.ranks.moved)

    def read_gpus(self, now: float) -> dict[str, Gpu]:
        settings, path = self.settings, Path(self.settings.readings)
        with suppress(OSError):
            if settings.readings and now - path.stat().st_mtime < _FRESH_SECONDS:
                return smi.own_gpus(path.read_text(errors="replace"), settings.mask, settings.allotted)
        return {}

    def has_printed(self) -> bool:
        before = self.output
        with suppress(OSError), self.settings.log.open("rb") as file:  # over NFS, only opening gives the present size
            self.output = os.fstat(file.fileno()).st_size
        return self.output != before

    def track_standstill(self, moved: float) -> None:
        task = self.task
        if moved > self.moved:
            self.moved, self.cpu_when_moved = moved, self.usage.cpu_seconds
        seconds = task.seen - self.moved
        if seconds >= _SHORTEST_STANDSTILL and not (task.ended or task.terminated):
            earlier = task.standstill
            if earlier and earlier.start != self.moved:
                task.longest_pause = max(task.longest_pause, earlier.end - earlier.start)
            cores = max(0, self.usage.cpu_seconds - self.cpu_when_moved) / seconds
            task.standstill = Standstill(self.moved, task.seen, cores, task.ranks)

    def save(self) -> None:
        write_task(self.settings.record, self.task)
        self.saved = self.task.seen

    def stop_if_idle(self) -> None:
        """End the program once any task's watcher has found the whole job idle."""
        now, note = self.task.seen, self.settings.record.with_name(STOP_NOTE)
        if now - min(self.moved, self.task.gpus_idle_since) >= self.settings.stop_after and not note.exists():
            self.judge(note)
        if self.stopped and now - self.stopped > _GRACE_SECONDS:
            self.family.send(signal.SIGKILL)
        elif not self.stopped and note.exists():
            self.stopped = self.task.terminated = now
            self.save()
            self.family.send(signal.SIGTERM)

    def judge(self, note: Path) -> None:
        from .findings.idleness import reason_to_stop  # most jobs never need it

        turn = note.with_name("judged")  # so that a thousand watchers do not each read a thousand records
        if not turn.exists() or time.time() - turn.stat().st_mtime > 2 * _TICK:
            turn.touch()
            self.save()
            reason = reason_to_stop(read_tasks(note.parent), self.task.seen, self.settings.stop_after)
            if reason:
                replace_text(note, reason)
