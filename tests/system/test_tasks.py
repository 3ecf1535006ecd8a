import signal
import threading

import pytest

from torchkiln.system import process
from torchkiln.system.errors import ToolFailed
from torchkiln.system.tasks import InOrder, TaskGroup, head_start, in_parallel, stop_if_asked


def test_a_tool_that_hangs_is_ended_with_its_children():
    done = process.capture(["sh", "-c", "echo started; sleep 600 & wait"], time_limit=2)
    assert (done.code, done.stdout) == (128 + signal.SIGKILL, "started\n")


def test_a_head_start_is_waited_for_and_keeps_its_errors_to_itself():
    codes = []

    def fail():
        codes.append(process.capture(["sh", "-c", "sleep 0.2; exit 3"]).code)
        raise ToolFailed("it failed", "")

    with head_start(fail):
        pass
    assert codes == [3]


def test_ctrl_c_ends_a_head_start_and_later_tools_still_run():
    started, codes = threading.Event(), []

    def hang():
        codes.append(process.capture(["sh", "-c", "echo; sleep 600"], on_line=lambda _: started.set()).code)

    def interrupt():
        started.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), head_start(hang):
        interrupt()
    assert codes == []
    assert process.capture(["true"]).code == 0


def fail(message="it failed"):
    raise ToolFailed(message)


def test_the_first_failure_ends_the_tools_of_inner_groups_and_is_the_one_raised():
    started, results = threading.Barrier(3), []

    def hang():
        results.append(process.capture(["sh", "-c", "echo; sleep 600"], on_line=lambda _: started.wait()))

    def fail_when_all_run():
        started.wait()
        fail("the first")

    with pytest.raises(ToolFailed, match="the first"):
        in_parallel([lambda: in_parallel([hang, hang]), fail_when_all_run])
    assert results == []


def test_a_failure_that_is_caught_stays_in_its_own_group():
    with TaskGroup() as outer:
        with head_start(lambda: in_parallel([fail, fail])):
            pass
        stop_if_asked()
        later = outer.start(lambda: process.capture(["true"]).code)
    assert later.result() == 0


def test_a_group_keeps_to_its_limit_and_to_the_order_of_its_calls():
    pair, places = threading.Barrier(2), threading.Semaphore(2)

    def work(number):
        assert places.acquire(blocking=False)
        pair.wait()
        places.release()
        return number

    assert in_parallel([lambda number=number: work(number) for number in range(6)], 2) == list(range(6))


def test_a_first_lock_against_a_mirror_that_refuses_ends_with_an_error(user, dead_address, tmp_path):
    user.write("requirements.txt", "torch\n")
    mirror = {"CONDA_CHANNEL_ALIAS": dead_address, "TORCHKILN_CACHE": str(tmp_path / "empty")}
    assert "does not answer" in user("lock", "--flavor=cpu", code=3, **mirror).stderr


def test_a_call_that_an_inner_task_starts_does_not_hide_that_tasks_failure():
    has_failed, seen = threading.Event(), []

    def outlast_the_inner_group():
        has_failed.wait()
        stop_if_asked()
        seen.append("went on")

    with TaskGroup() as outer:
        with pytest.raises(ToolFailed):
            in_parallel([lambda: (outer.start(outlast_the_inner_group), fail()), list])
        has_failed.set()
    assert seen == ["went on"]


def test_values_are_passed_on_in_order_and_as_early_as_can_be():
    in_order, so_far = InOrder("abc", (passed := []).append), []
    for name in "bac":
        in_order.put(name, name.upper())
        so_far.append("".join(passed))
    assert so_far == ["", "AB", "ABC"]
