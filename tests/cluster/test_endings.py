"""What is said of a job that has left the queue, and how arrays are written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchkiln.cluster.arrays import format_indices, parse_indices
from torchkiln.cluster.endings import ending, state_folder
from torchkiln.cluster.resources import parse_job_resources
from torchkiln.cluster.slurm import Status
from torchkiln.project.request import AllocationRequest, JobRequest
from torchkiln.system.errors import KilnError
from torchkiln.system.files import write_atomic

TIMED_OUT = "slurmstepd: error: *** JOB 9 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***\n"
OUT_OF_MEMORY = (
    "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=9.0. Some of your processes may have been killed\n",
    "[2026-01-01T00:00:00.000] error: Detected 1 oom_kill event in StepId=9.0.\n",
    "srun: error: n1: task 0: Out Of Memory\n",
    "slurmstepd-n1: error: StepId=9.0 exceeded memory limit (9 > 8), being killed\n",
)


@pytest.mark.parametrize(
    ("recorded", "text", "slurms_word", "state"),
    [
        ("CANCELLED", "job 9 ended with exit code 0\n", None, "CANCELLED"),
        ("RUNNING", "job 9 ended with exit code 0\n", None, "UNKNOWN"),
        ("RUNNING", TIMED_OUT + "more\n" * 9000, None, "TIMEOUT"),
        ("RUNNING", f"{TIMED_OUT}job 9 starts run 2 with x\n", None, "UNKNOWN"),
        ("REQUEUED", "", None, "UNKNOWN"),
        ("TIMEOUT", "", Status("FAILED", code=124), "TIMEOUT"),
        ("RUNNING", "", Status("NODE_FAIL"), "NODE_FAIL"),
        ("FAILED 1", "torch.OutOfMemoryError: CUDA out of memory\n", None, "FAILED"),
        *(("FAILED 1", line, Status("FAILED", code=1), "OUT_OF_MEMORY") for line in OUT_OF_MEMORY),
        ("", "job 9 ended with exit code 0\n", None, "COMPLETED"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_ending_is_the_same_once_slurm_has_forgotten(tmp_path, recorded, text, slurms_word, state):
    write_atomic(log := tmp_path / "cpu-9.log", text)
    if recorded:
        write_atomic(state_folder(log) / "ending", recorded)
    assert ending(log, slurms_word).state == ending(log).state == state


@given(st.sets(st.integers(0, 40), min_size=1))
def test_the_failed_tasks_are_in_the_form_that_array_takes(indices):
    assert set(parse_indices(format_indices(indices))) == indices


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"array": text}, "--array cannot be") for text in ("9-0", "0-9%0", "a", "1,", "0-9:0", "-1")),
        ({"array": "0-9999999"}, "over 100000 tasks"),
        *(({"warn": text}, "--warn cannot be") for text in ("0", "-5", "soon", "70000")),
        ({"requeue": "many"}, "--requeue cannot be"),
        ({"warn": "9", "allocation": AllocationRequest(sbatch=["--signal=USR2"])}, "does not go with"),
    ],
)
def test_what_is_refused_before_the_queue(options, cause):
    with pytest.raises(KilnError, match=cause):
        parse_job_resources(JobRequest(**options))


def test_the_warning_has_a_default_and_units():
    asked = [{}, {"requeue": "2"}, {"requeue": "2", "warn": "30"}, {"warn": "5m"}]
    assert [parse_job_resources(JobRequest(**options)).warn for options in asked] == [0, 120, 30, 300]
