"""The CPU time, memory and I/O of a task's processes, from /proc."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass

_TICKS = os.sysconf("SC_CLK_TCK")


@dataclass
class Usage:
    cpu_seconds: float = 0
    io_bytes: int = 0
    reads: int = 0
    read_bytes: int = 0
    memory: int = 0
    peak_memory: int = 0
    """This is the sum of each living process's own peak, so no burst between two samples is missed."""


def _read(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(8192).decode("latin-1")


def _stat(pid: int) -> list[str]:
    """Return the fields that follow the command's name, which may itself hold spaces."""
    return _read(pid, "stat").rpartition(") ")[2].split()


def _total(text: str, names: str) -> int:
    return sum(map(int, re.findall(rf"(?m)^(?:{names}):\s*(\d+)", text)))


def wakings(pid: int) -> int:
    """Return how often a process's main thread has gone to sleep."""
    with suppress(OSError):
        return _total(_read(pid, "status"), "voluntary_ctxt_switches")
    return 0


class Family:
    """The descendants of one process, other than a helper and ourselves. One that has lost its parent stays."""

    def __init__(self, root: int, helper: int) -> None:
        self.root, self.members, self._strangers = root, {root}, {helper, os.getpid()}

    def refresh(self) -> None:
        # A node has thousands of processes, so each is looked at only once.
        living = {int(name) for name in os.listdir("/proc") if name.isdecimal()}
        self.members &= living
        self._strangers &= living
        parents = {}
        for pid in living - self.members - self._strangers:
            with suppress(OSError, IndexError):
                parents[pid] = int(_stat(pid)[1])
        while True:
            children = {pid for pid, parent in parents.items() if parent in self.members} - self.members
            if not children:
                break
            self.members |= children
        self._strangers |= parents.keys() - self.members

    def usage(self) -> Usage:
        """Add up the members. A parent's CPU time and I/O include those of the children that it has buried."""
        usage = Usage()
        for pid in self.members:
            with suppress(OSError):
                usage.cpu_seconds += sum(map(int, _stat(pid)[11:15])) / _TICKS
                status = _read(pid, "status")
                usage.memory += _total(status, "VmRSS") << 10
                usage.peak_memory += _total(status, "VmHWM") << 10
                io = _read(pid, "io")
                usage.io_bytes += _total(io, "rchar|wchar|read_bytes")
                usage.reads += _total(io, "syscr")
                usage.read_bytes += _total(io, "rchar")
        return usage

    def send(self, signal: int) -> None:
        """Signal the program's processes, which leaves out the supervisor and its other helpers."""
        for pid in self.members:
            with suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
                if f"TORCHKILN_TASK={self.root}.".encode() in file.read():
                    os.kill(pid, signal)
