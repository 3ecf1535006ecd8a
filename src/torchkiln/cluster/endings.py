"""How a job ended, by Slurm's word, by what its script recorded, and by its log. Without accounting, Slurm forgets."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchkiln.cluster.slurm import Status
from torchkiln.system.files import write_atomic
from torchkiln.watch.findings.case import last_run
from torchkiln.watch.findings.failures import SLURM_KILLED_FOR_MEMORY

RECORDS = ".jobs"
"""This folder, beside the logs, has a record of each job and a folder for its script."""
_KILLED = {
    137: "it was killed with SIGKILL, as happens when memory runs out",
    138: "it had no handler for SIGUSR1, which --warn sends",
}
_NO_LAST_WORD = {
    "RUNNING": "it was killed before it could say why, and Slurm has forgotten it",
    "REQUEUED": "it left the queue before its next run, and Slurm has forgotten it",
}


def state_folder(log: Path) -> Path:
    return log.parent / RECORDS / log.stem


def errors_of(log: Path) -> Path:
    """Return where a job's errors are. A script that was submitted from inside an image may keep them apart."""
    apart = log.with_name(f"{log.name}.err")
    return apart if apart.is_symlink() else log


def recorded_ending(log: Path) -> Status | None:
    with suppress(OSError):
        text = (state_folder(log) / "ending").read_text(errors="replace")
        if found := re.fullmatch(r"([A-Z_]+) ?([0-9]+)?\s*", text):
            return Status(found[1], code=int(found[2]) if found[2] else None)
    return None


def ending(log: Path, slurms_word: Status | None = None) -> Status:
    """Weigh what is known of a job that has left the queue, and keep the answer for when Slurm no longer has one."""
    recorded = recorded_ending(log)
    end = slurms_word or (recorded if recorded and recorded.over else _from_the_log(log, recorded))
    # To Slurm, a job that stops for its warning with no requeue left has merely failed.
    if recorded and recorded.state in ("TIMEOUT", "PREEMPTED") and end.state == "FAILED":
        end = recorded
    # Slurm blames memory only if the batch shell itself was killed for it, and the program is in a step.
    if end.state in ("FAILED", "CANCELLED", "UNKNOWN") and SLURM_KILLED_FOR_MEMORY.search(last_run(errors_of(log))):
        end = Status("OUT_OF_MEMORY", code=end.code)
    if slurms_word and not (recorded and (end.state, end.code) == (recorded.state, recorded.code)):
        with suppress(OSError):
            write_atomic(state_folder(log) / "ending", f"{end.state} {'' if end.code is None else end.code}\n")
    return replace(end, reason=_KILLED.get(end.code or 0, end.reason)) if end.state == "FAILED" else end


def _from_the_log(log: Path, recorded: Status | None) -> Status:
    """Read the ending from the log, for a script that was killed outright or that the first release wrote."""
    tail = last_run(errors_of(log))
    if stopped := re.search(r"\*\*\* JOB \d+ ON .* CANCELLED AT .*", tail):
        causes = {"TIME LIMIT": "TIMEOUT", "PREEMPTION": "PREEMPTED", "NODE FAILURE": "NODE_FAIL", "REQUEUE": ""}
        if state := next((state for words, state in causes.items() if words in stopped[0]), "CANCELLED"):
            return Status(state)
    if not recorded and (ended := re.findall(r"job \d+ ended with exit code (\d+)", tail)):
        return Status("FAILED" if int(ended[-1]) else "COMPLETED", code=int(ended[-1]))
    return Status("UNKNOWN", _NO_LAST_WORD.get(recorded.state if recorded else "", "Slurm has forgotten it"))
