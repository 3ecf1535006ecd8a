"""Why a job has died: out-of-memory or crashed."""

from __future__ import annotations

import re

from ..stacks import details, place
from ..wording import size
from .case import Case, Finding
from .tracebacks import Error, first_error

SLURM_KILLED_FOR_MEMORY = re.compile(
    r"(?im)^\S*\s*(slurmstepd|srun|error)\S*: .*(oom.kill event|: Out Of Memory$|exceeded .*memory limit).*"
)
_ON_THE_GPU = re.compile(
    r"(CUDA|HIP)( error:)? out of memory|torch\.(cuda\.)?OutOfMemoryError|_STATUS_ALLOC_FAILED"
    r"|(cuda|hip)ErrorMemoryAllocation|hipErrorOutOfMemory|Cuda failure.*out of memory"
)
_SHARED = re.compile(
    r"(insufficient|out of|unable to allocate) shared memory|unable to (write to|resize) file </torch_"
    r"|(creating|extend) (shared memory segment )?/dev/shm/nccl|No space left on device.*/dev/shm"
)
_ON_THE_HOST = re.compile(r"DefaultCPUAllocator|\b(_Array)?MemoryError|Cannot allocate memory|std::bad_alloc")
# A GPU runs behind the program, which learns of such an error only when it next waits for a result.
_FROM_A_KERNEL = re.compile(r"CUDA error: (device-side assert|an illegal|misaligned address|unspecified launch)")
_WORKER_WAS_KILLED = re.compile(r"DataLoader worker \(pid \d+\) is killed by signal: Killed")
LAST_OUTPUT = "its last output was: "
_LONGEST_MESSAGE = 300
_MEMORIES = {
    "gpu": (
        "the GPU's memory ran out",
        "lower the batch size (see `torchkiln fit`), use bf16, or ask for a larger GPU; --mem does not help",
    ),
    "host": ("the host's memory ran out", "ask for more with --mem, or use fewer DataLoader workers"),
    "shared": (
        "shared memory (/dev/shm) ran out",
        "lower the DataLoader's num_workers, prefetch_factor or batch size, since each batch waits there",
    ),
}


def failure(case: Case) -> Finding | None:
    if not case.failed:
        return None
    error = first_error(case.log)
    return _out_of_memory(case, error) or _crashed(case, error)


def _out_of_memory(case: Case, error: Error | None) -> Finding | None:
    message, by_slurm = error.message if error else "", SLURM_KILLED_FOR_MEMORY.search(case.log)
    limit = max((task.asked.get("mem", 0) for task in case.tasks), default=0)
    was_killed = case.code == 137 or "SIGKILL" in message
    # A worker reports this by itself, and the main process then only says that the worker has gone.
    of_a_worker = _SHARED.search(case.log) and re.search("DataLoader worker|Bus error|NCCL error", message)
    if _ON_THE_GPU.search(message):
        memory = "gpu"
    elif _SHARED.search(message) or of_a_worker:
        memory = "shared"
    elif (
        by_slurm
        or case.state == "OUT_OF_MEMORY"
        or _ON_THE_HOST.search(message)
        or _WORKER_WAS_KILLED.search(case.log)
        or (was_killed and case.peak_memory > 0.8 * limit > 0)
    ):
        memory = "host"
    else:
        return None
    if memory == "host" and by_slurm:
        error, evidence = None, [by_slurm[0].strip()]
    else:
        evidence = _evidence(error) if error else ["it was killed with SIGKILL" if was_killed else "Slurm says so"]
    if memory == "host" and case.peak_memory:
        of_the_limit = f", and --mem was {size(limit)}" if limit else ""
        evidence.append(f"its processes were last seen with up to {size(case.peak_memory)}{of_the_limit}")
    summary, advice = _MEMORIES[memory]
    return Finding("out-of-memory", summary, evidence, advice, {"memory": memory, **_details(error)}, cause=summary)


def _crashed(case: Case, error: Error | None) -> Finding | None:
    if error:
        who = "the program" if error.rank is None else f"rank {error.rank}"
        kind = error.message.partition(":")[0]
        summary = f"{who} {'died' if error.is_fatal else 'failed'}: {_short(error.message)}"
        if _FROM_A_KERNEL.search(error.message):
            advice = "an earlier line may have started the kernel that failed; --env CUDA_LAUNCH_BLOCKING=1 shows which"
        elif not error.is_fatal:
            advice = "correct that line; the log has the whole traceback"
        elif error.stack:
            advice = (
                "the fault is in compiled code that this line calls, so check its arguments and that package's build"
            )
        else:
            advice = "if memory ran out, ask for more with --mem"
        cause = f"{kind} at {place(error.stack)}" if error.stack else kind
        return Finding("crashed", summary, _evidence(error)[1:], advice, _details(error), cause)
    if case.state == "UNKNOWN":
        return None
    lines = [line.strip() for line in case.log.splitlines()[1:] if line.strip() and not line.startswith("srun: ")]
    summary = f"the command ended with exit code {case.code}"
    advice = {
        127: "the command was not found, so check its spelling, and that the image has it",
        137: "it was killed with SIGKILL, as happens when memory runs out; ask for more with --mem",
        138: "it had no handler for SIGUSR1, which --warn sends",
    }.get(case.code or 0, "there is no Python traceback, so read the end of the log")
    evidence = [LAST_OUTPUT + _short(line) for line in lines[-1:]]
    return Finding("crashed", summary, evidence, advice, _details(None), cause=summary)


def _evidence(error: Error) -> list[str]:
    of_a_rank = "" if error.rank is None else f", on rank {error.rank}"
    return [_short(error.message), *([f"at {place(error.stack)}{of_a_rank}"] if error.stack else [])]


def _details(error: Error | None) -> dict[str, object]:
    return {"rank": error and error.rank, "exception": error and error.message, **details(error.stack if error else [])}


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_MESSAGE else f"{text[:_LONGEST_MESSAGE]}..."
