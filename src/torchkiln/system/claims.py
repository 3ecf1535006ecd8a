"""Locks and working folders that hold on a cluster's file systems, where `flock` is missing or local to a node.

A claim is a file that names the process which holds it. On that process's machine, anyone can tell whether it still
runs. Other machines go by the file's time, which the process keeps fresh.
"""

import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from torchkiln.system.files import remove_tree

_HEARTBEAT_SECONDS = 20
# A claim from another machine counts as dead after so long a silence. Nobody waits for a folder, so it gets longer.
_LOCK_SECONDS, _FOLDER_SECONDS = 300, 24 * 3600
_HIDDEN = "another user's"

_held: set[Path] = set()


@contextmanager
def try_lock(name: Path, *, shared: bool = False) -> Iterator[str]:
    """Try once to take a lock. Yield who is in the way, which is nobody ("") if the lock is now held."""
    # Each contender claims first and looks second, so of two that come together at least one sees the other.
    ours = name.with_name(f"{name.name}.{secrets.token_hex(6)}.{'shared' if shared else 'sole'}")
    with _claim(ours):
        rivals = []
        for other in set(name.parent.glob(f"{name.name}.*.{'sole' if shared else '*'}")) - {ours}:
            if holder := _living_holder(other, _LOCK_SECONDS):
                rivals.append(holder)
            else:
                other.unlink(missing_ok=True)
        yield min(rivals, default="")


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Yield a private folder that is removed afterwards. Those that killed runs left behind go first."""
    for leftover in abandoned_scratch(parent):
        remove_tree(leftover)
    folder = parent / secrets.token_hex(6)
    with _claim(folder.with_suffix(".claim")):
        try:
            folder.mkdir(mode=0o700)
            yield folder
        finally:
            remove_tree(folder)


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """Yield a free path for a folder that is named by its content. It then gets that name, whole or not at all."""
    with scratch(target.parent) as work:
        yield work / "draft"
        try:
            (work / "draft").rename(target)
        except OSError:
            if not target.exists():  # else another process was quicker
                raise


def abandoned_scratch(parent: Path) -> Iterator[Path]:
    """Yield what killed runs left: each folder, and then its claim."""
    for claim in parent.glob(f"{'[0-9a-f]' * 12}.claim"):
        if not _living_holder(claim, _FOLDER_SECONDS):
            yield from (claim.with_suffix(""), claim)


@contextmanager
def _claim(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}")
    _start_heartbeat()
    try:
        with draft.open("w") as file:
            file.write(f"{socket.gethostname()} {_machine()} {os.getpid()} {_start_time(os.getpid())}\n")
            file.flush()
            draft.rename(path)
            _held.add(path)
            yield
    finally:
        _held.discard(path)
        path.unlink(missing_ok=True)
        draft.unlink(missing_ok=True)


def _living_holder(claim: Path, patience: float) -> str:
    """Name the process that holds a claim, unless it is known to have ended."""
    try:
        with claim.open() as file:
            words, silence = file.read().split(), time.time() - os.fstat(file.fileno()).st_mtime
    except FileNotFoundError:
        return ""
    except PermissionError:
        return "another user's torchkiln"
    if len(words) != 4:  # a crash of the machine can leave a claim empty
        return ""
    host, machine, pid, started = words
    here = (host, machine) == (socket.gethostname(), _machine())
    alive = _start_time(int(pid)) in (started, _HIDDEN) if here else silence < patience
    return f"process {pid} on {host}" if alive else ""


@cache
def _machine() -> str:
    """Return a name for the set of processes that this one can see. It differs after a reboot, and in a container."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{Path('/proc/self/ns/pid').stat().st_ino}"


def _start_time(pid: int) -> str:
    """Return when a process started, which tells it from a later one with the same id. One that has ended has none."""
    try:
        os.kill(pid, 0)
        state, *fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except (ProcessLookupError, FileNotFoundError):
        return ""
    except PermissionError:
        return _HIDDEN
    return "" if state == "Z" else fields[18]


@cache
def _start_heartbeat() -> None:
    def beat() -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            for path in list(_held):
                with suppress(OSError):
                    os.utime(path)

    threading.Thread(target=beat, daemon=True).start()
