"""Gathering the notes that probe.py leaves in each Python process, and telling the ranks from their helpers."""

from __future__ import annotations

import marshal
import os
import re
import signal
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Collection

from .probe import activity_of
from .processes import wakings
from .record import Rank, Stack
from .stacks import parse_dump

_SILENT_SECONDS = 4
_HELPER = re.compile(
    r"/torch/utils/data/_utils/worker\.py|/compile_worker/|/multiprocessing/(resource_tracker|managers)\.py:(main|_run)"
    r"|/multiprocessing/pool\.py:worker|/concurrent/futures/process\.py:_process_worker|/wandb/sdk/service/"
    r"|/torch/distributed/launcher/|/torch/distributed/(run|launch)\.py|/(deepspeed/launcher|accelerate/commands)/"
)
_WAITS_FOR_CHILDREN = re.compile(r"/subprocess\.py:|/multiprocessing/(spawn|process)\.py:join")


@dataclass
class Note:
    rank: int
    started: float
    written: float
    moved: float
    """The main thread's stack last changed at this time."""
    stack: Stack
    activity: str
    seconds: dict[str, float]
    workers: int
    trains: bool
    has_torch: bool
    thread: int
    dump: int

    def passes_through(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.search(f"{file}:{function}") for file, _, function in self.stack)


class Ranks:
    """The ranks of one task. A script may run several programs in turn, and they count as the same rank."""

    def __init__(self, folder: Path, *, on_gpus: bool) -> None:
        self.folder, self.on_gpus = folder, on_gpus
        self.known: dict[int, Rank] = {}
        self.moved = 0.0
        self._counted: dict[int, dict[str, float]] = {}
        self._wakings: dict[int, int] = {}

    def refresh(self, living: Collection[int], now: float) -> dict[str, float]:
        """Read the notes, and return the seconds that the ranks have spent on each activity since the last time."""
        notes = self._read(living)
        spent: dict[str, float] = {}
        self.known = {number: replace(rank, ended=True) for number, rank in self.known.items()}
        for pid, note in _chosen(notes, living).items():
            seconds = dict(self.known[note.rank].seconds) if note.rank in self.known else {}
            for activity, total in note.seconds.items():
                new = total - self._counted.get(pid, {}).get(activity, 0)
                for sums in (seconds, spent):
                    sums[activity] = sums.get(activity, 0) + new
            stack = note.stack
            if pid in living and now - note.written > _SILENT_SECONDS:
                stack = self._dumped_stack(pid, note) or stack
            self.known[note.rank] = Rank(
                note.rank, stack, activity_of(stack[::-1]), seconds, note.workers, note.trains, ended=pid not in living
            )
            self.moved = max(self.moved, now if self._has_woken(pid, note) else note.moved)
        self._counted = {pid: note.seconds for pid, note in notes.items()}
        self._wakings = {pid: count for pid, count in self._wakings.items() if pid in living}
        return spent

    def _read(self, living: Collection[int]) -> dict[int, Note]:
        notes = {}
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # a site may sweep its /tmp
        for path in list(self.folder.iterdir()):
            with suppress(OSError, ValueError, EOFError, TypeError):
                pid = int(path.stem)
                if path.suffix == ".note":
                    notes[pid] = Note(**marshal.loads(path.read_bytes()))
                if pid not in living and not Path(f"/proc/{pid}").exists():
                    path.unlink()
        return notes

    def _has_woken(self, pid: int, note: Note) -> bool:
        """Say whether a rank that is always found in a collective has been through it. A GPU's rank polls instead."""
        before, self._wakings[pid] = self._wakings.get(pid), wakings(pid)
        polls = self.on_gpus or any(function == "init_process_group" for _, _, function in note.stack)
        return note.activity == "collective" and not polls and before not in (None, self._wakings[pid])

    def _dumped_stack(self, pid: int, note: Note) -> Stack:
        """Return the stack of a process whose probe cannot get the GIL, or else ask for it."""
        path = self.folder / f"{pid}.dump"
        with suppress(OSError):
            if path.stat().st_mtime > note.written + 1:
                return parse_dump(path.read_text(errors="replace").rpartition("hread 0x")[2])  # the main one is last
            # The program may have closed the file, and given its number to one of its own.
            if note.thread > 0 and path.samefile(f"/proc/{pid}/fd/{note.dump}"):
                os.truncate(path, 0)
                os.kill(note.thread, signal.SIGURG)  # Linux picks that thread, so no call of the program's is cut short
        return []


def _chosen(notes: dict[int, Note], living: Collection[int]) -> dict[int, Note]:
    """Return one process for each rank. One that only waits for its children counts if there is no other."""
    notes = {pid: note for pid, note in notes.items() if not note.passes_through(_HELPER)}
    working = {pid: note for pid, note in notes.items() if not note.passes_through(_WAITS_FOR_CHILDREN)} or notes
    best_last = sorted(working, key=lambda pid: (working[pid].has_torch, pid in living, -working[pid].started))
    return {pid: working[pid] for pid in {working[pid].rank: pid for pid in best_last}.values()}
