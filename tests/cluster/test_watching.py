"""A hang across two nodes of a real Slurm, from its stacks to its verdict."""

import shutil

import pytest

from tests.support.slurm import await_end, log_of, submitted, wait_until
from tests.watch.record import HERE

pytestmark = pytest.mark.slow


def test_a_hang_across_two_nodes_is_shown_and_stopped(me):
    shutil.copy(HERE / "program.py", me.folder / "hanging.py")
    options = ("--nodes=2", "--distributed", "--stop-if-idle=12s")
    number = submitted(me, *options, "--", "python", "hanging.py", "one_rank_hangs")

    def innermost():
        return {each["ranks"][0]: each["frames"][-1] for each in me.json("explain", number, "--stacks")["stacks"]}

    wait_until(lambda: innermost().get(1, {}).get("function") == "one_rank_hangs", 180)
    assert me.json("explain", number)["state"] == "RUNNING"
    assert await_end(me, number)["exit_code"] == 143
    [found] = me.json("explain", number)["findings"]
    assert (found["id"], found["rank"], found["function"]) == ("stalled", 1, "one_rank_hangs")
    assert log_of(me, number).count("stack of rank") == 2
    assert log_of(me, number).endswith(me("explain", number).stdout)
