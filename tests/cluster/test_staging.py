"""A pack on two nodes of a real Slurm."""

from pathlib import Path

import pytest

from tests.support.slurm import await_end, await_log, log_of, submitted, wait_until

pytestmark = pytest.mark.slow

READER = """
import signal, time
def save(*_):
    time.sleep(2)
    print("read " + open("/data/late").read(), end="", flush=True)
    exit()
signal.signal(signal.SIGTERM, save)
print("read " + open("/data/early").read(), end="", flush=True)
time.sleep(600)
"""


def test_each_node_has_one_copy_which_outlasts_a_signal_but_not_the_job(me):
    for name in "early", "late":
        me.write(f"../words/{name}", f"{name}\n")
    me("pack", "../words", "--output", "../words.sqfs")
    options = ("--nodes=2", "--sbatch=--ntasks-per-node=2", "--mpi=none", "--data=../words.sqfs:/data", "--stage")
    number = submitted(me, *options, "--", "python", "-c", READER)

    def copies():
        return list(Path("/tmp").glob(f"torchkiln-0-{number}/data-*/*"))

    await_log(me, number, "read early", 4)
    assert len(copies()) == log_of(me, number).count("staged ") == 2
    me.shell("scancel", number)
    await_end(me, number)
    assert log_of(me, number).count("read late") == 4
    wait_until(lambda: not copies(), 5)
