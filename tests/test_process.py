import signal

from torchkiln import process


def test_a_tool_that_hangs_is_ended_with_its_children():
    done = process.capture(["sh", "-c", "echo started; sleep 600 & wait"], time_limit=2)
    assert (done.code, done.stdout) == (128 + signal.SIGKILL, "started\n")
