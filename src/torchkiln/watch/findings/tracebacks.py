"""Finding the first real error in a log, among those of the ranks that it dragged down and of torchrun."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ..record import Stack
from ..stacks import parse_dump

_RANK = re.compile(r"\[rank(\d+)\]: ?")
_OTHER_PREFIX = re.compile(r"\x1b\[[0-9;]*m|^\[default\d+\]:")
_FRAME = re.compile(r'\s+File "(.*?)", line (\d+)(?:, in (.+))?')
_EXCEPTION = re.compile(
    r"(?:[\w<>]+\.)*(?:\w*(?:Error|Exception|Interrupt|Exit|Iteration|Warning)\b|error:|[A-Z][a-z]+[A-Z]\w*(?=: |$))"
    r"|(?:[\w<>]+\.)+[A-Z]\w*(?=: |$)"
)
_OF_A_LAUNCHER = re.compile(
    r"ChildFailedError|SignalException|ProcessExitedException|CalledProcessError|DataLoader worker .* exited unexp"
)
_OF_A_BYSTANDER = re.compile(
    r"Connection (closed|reset) by|Broken ?[pP]ipe|ncclRemoteError|remote process exited|communicator was aborted"
    r"|Socket closed|DistNetworkError|failed to recv|Read error \["
)
TIMED_OUT = re.compile(
    r"Timed out waiting \d+ms|collective operation timeout|monitoredBarrier|Socket Timeout|wait timeout after"
    r"|Timed out after \d+ seconds waiting|DataLoader timed out|Application timeout caused pair closure"
)


@dataclass
class Error:
    message: str
    stack: Stack
    rank: int | None = None
    is_fatal: bool = False
    """A signal such as SIGSEGV ended Python, so there was no exception."""


def first_error(log: str) -> Error | None:
    """Return the error that began a job's end."""
    errors = _exceptions(log)
    own = [error for error in errors if not _OF_A_LAUNCHER.search(error.message)]
    # A rank may have logged errors that it survived, and the last of a chain is the one that it died of.
    last = {error.rank: error for error in own if not _OF_A_BYSTANDER.search(error.message)}
    if len(last) > 1:
        last.pop(None, None)
    ordered = [error for error in own if last.get(error.rank) is error]
    fatal = _fatal_error(log)
    # A rank's exception can make it abort as it exits.
    if fatal and not (ordered and "Aborted" in fatal.message):
        return fatal
    if ordered:
        error = min(ordered, key=lambda error: bool(TIMED_OUT.search(error.message)))
        error.rank = _first_to_fail(log) if error.rank is None else error.rank
        return error
    return _killed_rank(log) or next(iter(own or errors), None)


def _exceptions(log: str) -> list[Error]:
    """Return each traceback. Ranks print theirs at the same time, and torch marks each line with its rank."""
    errors: list[Error] = []
    unfinished: dict[int | None, Stack] = {}
    previous = ""
    for whole in log.splitlines():
        *_, marked, line = ["", *_RANK.split(_OTHER_PREFIX.sub("", whole))]
        rank, frame = int(marked) if marked else None, _FRAME.match(line)
        if line.endswith("Traceback (most recent call last):"):
            if not previous.startswith(("Exception ignored", "--- Logging error")):
                unfinished[rank] = []
        elif frame and (rank in unfinished or not frame[3]):  # a SyntaxError has no heading
            unfinished.setdefault(rank, []).append((frame[1], int(frame[2]), frame[3] or "<module>"))
        elif unfinished.get(rank) and _EXCEPTION.match(line):
            errors.append(Error(line.strip(), unfinished.pop(rank), rank))
        previous = line
    return errors


def _fatal_error(log: str) -> Error | None:
    found = re.search(r"Fatal Python error: (.*)", log)
    if not found:
        return None
    thread = re.search(r"(?:Current thread 0x|Stack \(most).*\n((?: +File .*\n)*)", log[found.end() :])
    stack = parse_dump(thread[1]) if thread else []
    return Error(found[1].strip(), stack, _rank_that_exited_with(log, r"-(?:4|6|7|8|11)|13[24569]"), is_fatal=True)


def _killed_rank(log: str) -> Error | None:
    rank = _rank_that_exited_with(log, "-9|137")
    return None if rank is None else Error("Killed by SIGKILL", [], rank, is_fatal=True)


def _first_to_fail(log: str) -> int | None:
    return _rank_that_exited_with(log.partition("Root Cause (first observed failure)")[2], r"-?\d+")


def _rank_that_exited_with(log: str, codes: str) -> int | None:
    """Look a rank up in the table that torchrun prints."""
    found = re.search(rf"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (?:{codes}) ", log)
    return int(found[1]) if found else None
