"""The watcher inside real job scripts, which are started here in a small real image."""

import re

import pytest

from tests.support.slurm import JOB, run_job, with_a_pretend_node
from tests.watch.test_gpus import IDLE, nvidia_smi
from torchkiln.cluster.logs import LogReader


@pytest.fixture
def user(tiny, tmp_path):
    return with_a_pretend_node(tiny(tmp_path / "it's $a project"))


OWN_SIGNALS = """
import os, signal, subprocess, threading, time
assert {signal.getsignal(n) for n in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGPROF)} == {0}
assert threading.active_count() == 1 and len(os.listdir("/proc/self/task")) == 2
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.kill(os.getpid(), signal.SIGUSR1)  # this would end the process if the probe's thread took it
time.sleep(1)
assert signal.sigtimedwait([signal.SIGUSR1], 0)
subprocess.run(["rm", "-r", os.environ["TORCHKILN_WATCH"]], check=True)
for pid in filter(str.isdecimal, os.listdir("/proc")):
    if os.environ["TORCHKILN_WATCH"] in subprocess.getoutput(f"cat /proc/{pid}/cmdline | tr -cd '[:print:]'"):
        os.kill(int(pid), signal.SIGKILL)
        print("killed the watcher")
time.sleep(1.5)
print("finished")
"""


@pytest.mark.slow
@pytest.mark.parametrize("snapshot", ["--snapshot", "--no-snapshot"])
def test_the_program_keeps_its_signals_and_outlives_the_watcher(user, snapshot):
    user.write("own.py", OWN_SIGNALS)
    lines = run_job(user, snapshot, "--", "python", "own.py").splitlines()
    assert lines[1:4] == ["killed the watcher", "finished", f"job {JOB} ended with exit code 0"]


@pytest.mark.slow
def test_no_watch_leaves_python_alone(user):
    log = run_job(
        user, "--no-watch", "--", "python", "-c", "import os; 1 / (len(os.listdir('/proc/self/task')) - 1)", code=1
    )
    assert "verdict" not in log
    assert user.json("explain")["findings"][0]["exception"].startswith("ZeroDivisionError")


@pytest.mark.slow
def test_an_idle_gpu_stops_the_job_although_its_program_then_exits_with_0(user):
    user.write("tools/nvidia-smi", f"#!/bin/sh\nprintf '{nvidia_smi(IDLE)}'\n").chmod(0o755)
    user.write(
        "<b>.py", "import signal, time\nsignal.signal(15, lambda *_: exit())\nwhile not time.sleep(0.2): print()"
    )
    env = {"PATH": f"{user.folder}/tools:{user.env['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
    log = run_job(
        user, "--gpus=1", "--stop-if-idle=3s", "--", "python", "<b>.py", "--password=hunter22", code=143, **env
    )
    assert re.search(
        r'<b>.py", line 3.*\nverdict on job \d+: --stop-if-idle ended it, since its GPUs had been idle', log
    )
    assert [finding["id"] for finding in user.json("explain", "--html", "job.html")["findings"]] == ["gpu-unused"]
    page = (user.folder / "job.html").read_text()
    assert "power of GPU 0 on n1" in page
    assert not re.search("<b>|<script|src=|href=|hunter22", page)


@pytest.mark.slow
def test_a_sweep_is_summed_up_by_cause_and_listed_by_its_command(user):
    user.write("sweep", "true\npython -c 1/0\npython -c 2/0\n")
    assert "crashed: commands 2-3, as in command 2: " in run_job(user, "--each", "sweep", code=1)
    assert [len(user.json("explain", f"{JOB}_{line}")["findings"]) for line in (1, 3)] == [0, 1]
    assert user("logs", f"{JOB}_2", "--tail", "1").stdout == "ZeroDivisionError: division by zero\n"
    assert re.search(r"FAILED +0:00:\d\d +0 +\d+ s ago +3 commands: true", user("jobs").stdout)


@pytest.mark.parametrize(
    "text", ["", "a", "a\n", "\n\n", "a\nb\nc", "a\r\nb\r\n", f"a\n{'b' * (1 << 20)}\nc\n"], ids=len
)
@pytest.mark.parametrize("count", [0, 1, 2, 9])
def test_the_tail_of_a_log(project, text, count):
    (log := project.root / "log").write_bytes(text.encode())
    reader = LogReader(project, {None: log}, (shown := []).append)
    reader.skip_to_the_last(count)
    reader.read([None])
    assert "".join(shown) == "".join(text.splitlines(keepends=True)[-count:] if count else ())


@pytest.mark.slow
@pytest.mark.parametrize("snapshot", ["--snapshot", "--no-snapshot"])
@pytest.mark.parametrize("user_site", ["PYTHONNOUSERSITE=1", "PYTHONNOUSERSITE="])
def test_the_programs_own_sitecustomize_still_runs(user, snapshot, user_site):
    user.write("hooks/sitecustomize.py", "import os\nFOLDER = os.path.dirname(__file__)\n")
    program = "import os, sitecustomize; print(sitecustomize.FOLDER[-5:], len(os.listdir('/proc/self/task')))"
    variables = ("--env", user_site, "--env", f"PYTHONPATH={user.folder}/hooks")
    assert run_job(user, snapshot, *variables, "--", "python", "-c", program).splitlines()[1] == "hooks 2"
