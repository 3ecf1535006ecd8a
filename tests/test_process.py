import signal
import threading

import pytest

from torchkiln import process
from torchkiln.errors import ToolFailed


def test_a_tool_that_hangs_is_ended_with_its_children():
    done = process.capture(["sh", "-c", "echo started; sleep 600 & wait"], time_limit=2)
    assert (done.code, done.stdout) == (128 + signal.SIGKILL, "started\n")


def test_a_head_start_is_waited_for_and_keeps_its_errors_to_itself():
    codes = []

    def fail():
        codes.append(process.capture(["sh", "-c", "sleep 0.2; exit 3"]).code)
        raise ToolFailed("it failed", "")

    with process.head_start(fail):
        pass
    assert codes == [3]


def test_ctrl_c_ends_a_head_start_and_later_tools_still_run():
    started, codes = threading.Event(), []

    def hang():
        codes.append(process.capture(["sh", "-c", "echo; sleep 600"], on_line=lambda _: started.set()).code)

    def interrupt():
        started.wait()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), process.head_start(hang):
        interrupt()
    assert codes == [128 + signal.SIGKILL]
    assert process.capture(["true"]).code == 0
