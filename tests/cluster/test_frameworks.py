"""Real Lightning, Accelerate, DDP and mpi4py programs on the two-node Slurm, with gloo."""

import re
from pathlib import Path

import pytest

from tests.support.slurm import UNCHECKED, await_end, await_log, log_of, submitted

pytestmark = pytest.mark.slow

PROGRAM = ("python", "frameworks.py")
LATE_AT_THE_EXIT_BARRIER = """\
import os, time
if os.environ["SLURM_NODEID"] == "1":
    from torch.distributed.elastic.utils import store
    def arrive_and_pause(*, arrive=store._barrier_nonblocking, **arguments):
        key = arrive(**arguments)
        print("n2 is late", flush=True)
        time.sleep(3)
        return key
    store._barrier_nonblocking = arrive_and_pause
"""


@pytest.fixture(autouse=True)
def _programs(me):
    me.copy(Path(__file__).with_name("programs"))


def reports(printed):
    return sorted(re.findall(r"(?m)^(\w+) on (n\d): (\d) ranks, weight (\S+)", printed))


@pytest.mark.parametrize(("nodes", "gpus"), [(1, 2), (2, 1)])
def test_each_runs_unchanged_under_distributed(me, nodes, gpus):
    asked = (f"--nodes={nodes}", f"--gpus={gpus}", "--distributed", "--wait", "--", *PROGRAM)
    found = reports(me(*UNCHECKED, *asked, "ddp", "accelerate", "lightning", DEVICES=str(gpus)).stdout)
    assert (len(found), len({node for _, node, _, _ in found})) == (6, nodes)
    # The ranks of each have ended with the same weights, though each saw other data.
    assert [each[:2] for each in sorted({(name, ranks, weight) for name, _, ranks, weight in found})] == [
        (name, "2") for name in ("accelerate", "ddp", "lightning")
    ]


def test_lightning_uses_both_gpus_of_a_plain_job(me):
    done = me(*UNCHECKED, "--gpus=2", "--wait", "--", *PROGRAM, "lightning", DEVICES="2")
    assert [ranks for _, _, ranks, _ in reports(done.stdout)] == ["2", "2"]


def test_lightning_requeues_itself_with_a_task_for_each_gpu(me):
    asked = ("--gpus=2", "--task-per-gpu", "--warn=60", "--", *PROGRAM, "lightning")
    number = submitted(me, *asked, DEVICES="2", SLOW_AT_FIRST="1")
    await_log(me, number, "halfway", 2)
    me.shell("scancel", "--batch", "--signal=USR1", number)
    assert await_end(me, number)["state"] == "COMPLETED"
    assert re.findall(r"training from step (\d)", log_of(me, number)) == ["0", "0", "2", "2"]


def test_mpi4py_gets_its_ranks_from_srun(me):
    code = "from mpi4py.MPI import COMM_WORLD as world; print(f'sum {world.allreduce(world.rank + 1)}')"
    done = me(*UNCHECKED, "--nodes=2", "--gpus=2", "--task-per-gpu", "--wait", "--", "python", "-c", code)
    assert "--mpi=pmi2" in done.stderr
    assert done.stdout.count("sum 10") == 4


def test_a_node_that_is_slow_to_leave_gets_no_error_from_torchrun(me):
    me.write("late/sitecustomize.py", LATE_AT_THE_EXIT_BARRIER)
    done = me(*UNCHECKED, "--nodes=2", "--distributed", "--env=PYTHONPATH=late", "--wait", "--", "true")
    assert "n2 is late" in done.stdout
    assert "Traceback" not in done.stdout
