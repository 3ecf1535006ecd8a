"""Logs that a run on a CPU cannot give. They are made up, in the forms that torch, torchrun and Slurm print."""

import pytest

from torchkiln.watch.findings.case import Case
from torchkiln.watch.findings.failures import failure


def traceback(message, line=7, prefix=""):
    lines = ["Traceback (most recent call last):", f'  File "train.py", line {line}, in <module>', "    step()"]
    lines += ['  File "/opt/env/lib/python3.11/site-packages/torch/x.py", line 1, in f', "    g()", message]
    return [prefix + each for each in lines]


def mixed(*tracebacks):
    return [line for lines in zip(*tracebacks, strict=True) for line in lines]


def torchrun(rank, code):
    return [
        *traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", 99),
        "Root Cause (first observed failure):",
        f"  rank      : {rank} (local_rank: 1)",
        f"  exitcode  : {code} (pid: 14750)",
    ]


GPU = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
PEER = "RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.2]:4711"
BUS = "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm)."
WORKER = "RuntimeError: DataLoader worker (pid(s) 12) exited unexpectedly"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (traceback(GPU), {"id": "out-of-memory", "memory": "gpu", "line": 7}),
        (traceback("RuntimeError: HIP out of memory. Tried to allocate 2.00 GiB"), {"memory": "gpu"}),
        (traceback("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), {"memory": "gpu"}),
        ([BUS, *traceback(WORKER)], {"memory": "shared"}),
        (traceback("MemoryError"), {"memory": "host"}),
        (
            [*traceback("RuntimeError: DataLoader worker (pid 12) is killed by signal: Killed. "), *traceback(WORKER)],
            {"memory": "host"},
        ),
        ([*traceback(PEER), "slurmstepd: error: Detected 1 oom_kill event in StepId=4.0."], {"memory": "host"}),
        ([*traceback(GPU), "trying a smaller batch", *traceback("KeyError: 'x'", 9)], {"id": "crashed", "line": 9}),
        (
            [*mixed(traceback(PEER, 5, "[rank0]: "), traceback("ValueError: nan", 8, "[rank3]: ")), *torchrun(0, 1)],
            {"exception": "ValueError: nan", "rank": 3, "line": 8},
        ),
        ([*traceback("AssertionError"), *traceback(PEER), *torchrun(5, 1)], {"exception": "AssertionError", "rank": 5}),
        ([*traceback(PEER), *torchrun(5, -9)], {"exception": "Killed by SIGKILL", "rank": 5}),
        (traceback("mine.Diverged: at step 3"), {"exception": "mine.Diverged: at step 3"}),
        (
            [*traceback("OSError: no data"), "Exception ignored in: <function f>", *traceback("TypeError: late")],
            {"exception": "OSError: no data"},
        ),
        (['  File "train.py", line 3', "    x =", "       ^", "SyntaxError: invalid syntax"], {"line": 3}),
        (["", "sh: pyhton: not found"], {"id": "crashed", "evidence": ["its last output was: sh: pyhton: not found"]}),
    ],
)
def test_the_cause_is_read_from_the_log(lines, expected):
    found = failure(Case("FAILED", 1, [], "\n".join(lines))).as_json()
    assert {key: found[key] for key in expected} == expected
