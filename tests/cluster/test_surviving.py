"""Signals, requeues and endings, on a real Slurm with a real image."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.support.slurm import UNCHECKED, as_if_forgotten, await_end, await_log, log_of, submitted, wait_until

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("programs")
SAVER = ("python", "saver.py")


@pytest.fixture(autouse=True)
def _programs(me):
    me.copy(PROGRAMS)


@pytest.mark.parametrize(
    ("how", "command", "signal", "ending"),
    [
        ([], (*SAVER, "0"), "SIGTERM", ("CANCELLED", 143)),
        (["--signal=USR1"], (*SAVER, "5"), "SIGUSR1", ("FAILED", 5)),
        (["--signal=USR1"], ("sh", "-c", "python saver.py 0; echo more"), "SIGUSR1", ("FAILED", 138)),
        (
            ["--batch", "--signal=USR1"],
            ("bash", "-c", "trap 'echo tidy' EXIT; python saver.py 0 && exit 6"),
            "SIGUSR1",
            ("FAILED", 6),
        ),
    ],
)
def test_a_signal_reaches_the_program_once_and_its_image_stays_readable(me, how, command, signal, ending):
    number = submitted(me, "--", *command)
    await_log(me, number, "is ready")
    me.shell("scancel", *how, number)
    end = await_end(me, number)
    assert re.findall(r"rank 0 (?:got )?(SIG\w+|saved)", log_of(me, number)) == [signal, "saved"]
    assert (end["state"], end["exit_code"]) == ending
    assert "exit code 0" not in log_of(me, number)


def test_every_rank_saves_though_another_has_exited_with_an_error(me):
    number = submitted(me, "--nodes=2", "--gpus=2", "--distributed", "--warn=30", "--", "saver.py", "9")
    await_log(me, number, "is ready", 4)
    me.shell("scancel", "--batch", "--signal=USR1", number)
    assert await_end(me, number)["exit_code"] == 9
    assert (log_of(me, number).count("got SIGUSR1"), log_of(me, number).count("saved")) == (4, 4)


def test_a_sweep_stops_at_the_warning_and_then_runs_only_what_is_left(me):
    me.write("left.txt", 'echo first\n[ -n "$SLURM_RESTART_COUNT" ] || python saver.py 75\nsleep 4; echo last\n')
    number = submitted(me, "--each", "left.txt", "--requeue=1")
    wait_until(lambda: "ready" in "".join(path.read_text() for path in me.folder.glob(f"logs/cpu-{number}/2.log")))
    me.shell("scancel", "--batch", "--signal=USR1", number)
    assert await_end(me, number)["state"] == "COMPLETED"
    assert re.findall(r"command (\d) starts", log_of(me, number)) == ["1", "2", "2", "3"]


def test_training_reaches_its_last_step_through_two_requeues(me):
    # Slurm looks at its clock every 30 s and warns up to that much early, so a longer warning could precede the script.
    asked = ("--time=1", "--warn=15", "--requeue=3", "--wait", "--", "python", "resumable.py")
    printed = me(*UNCHECKED, *asked, "requeued.pt").stdout
    assert re.findall(r"starts run (\d)|saved at step (\d+)", printed) == [
        *(("1", ""), ("", "10"), ("2", ""), ("", "20"), ("3", ""))
    ]
    assert me("run", "--image", "cpu", "--", "python", "resumable.py", "unbroken.pt").stdout in printed


@pytest.mark.parametrize(("code", "runs"), [(0, ["1"]), (75, ["1", "2"])])
def test_after_the_signal_only_exit_code_0_means_finished(me, code, runs):
    command = f'[ -n "$SLURM_RESTART_COUNT" ] || exec python saver.py {code}'
    number = submitted(me, "--requeue=3", "--", "sh", "-c", command)
    await_log(me, number, "is ready")
    me.shell("scancel", "--batch", "--signal=USR1", number)
    assert await_end(me, number)["state"] == "COMPLETED"
    assert re.findall(r"starts run (\d)", log_of(me, number)) == runs


def test_a_signal_to_every_process_during_the_doctor_reaches_the_program(me):
    slow = "import os, sys, time\nif 'doctor' in sys.argv and not os.path.exists('met'):\n"
    me.write("slow/sitecustomize.py", slow + "    open('met', 'w'); time.sleep(60)\n")
    number = me("submit", "--image=cpu", "--env=PYTHONPATH=slow", "--", *SAVER, "0").stdout.strip()
    wait_until((me.folder / "met").exists)
    me.shell("scancel", "--signal=USR1", number)
    assert await_end(me, number)["state"] == "COMPLETED"
    assert "rank 0 saved" in log_of(me, number)


def test_the_image_outlives_slurms_signal_under_run_in_the_users_own_script(me):
    me.write(
        "own.sh", f"#!/bin/bash\ntrap : TERM\n{shlex.join([*me.program, 'run', '--', *SAVER, '0'])} &\nwait; wait\n"
    )
    number = me.shell("sbatch", "--parsable", "--output=logs/own-%j.log", "own.sh").stdout.strip()
    await_log(me, number, "is ready")
    me.shell("scancel", number)
    await_log(me, number, "rank 0 saved", seconds=40)


def test_a_warning_that_comes_while_the_script_first_waits_for_slurm_reaches_the_program(me):
    scontrol = f'#!/bin/sh\n[ "$1" != update ] || kill -USR1 $PPID\nexec {shutil.which("scontrol")} "$@"\n'
    me.write(".early/scontrol", scontrol).chmod(0o755)
    path = f"{me.folder}/.early:{os.environ['PATH']}"
    number = submitted(me, "--requeue=0", "--warn=30", "--", *SAVER, "75", PATH=path)
    assert await_end(me, number)["state"] == "TIMEOUT"
    assert "rank 0 saved" in log_of(me, number)


def test_the_limit_requeues_as_often_as_allowed_and_then_times_out(me):
    # The first run must last until the limit, and by chance Slurm may warn it just before.
    number = submitted(me, "--time=10", "--warn=1", "--requeue=1", "--", *SAVER, "75", IGNORE_FIRST_WARNING="1")
    await_log(me, number, "is ready")
    # Slurm's shortest limit is a minute, so the job's end is moved forward.
    me.shell("scontrol", "update", f"JobId={number}", "EndTime=now+2")
    await_log(me, number, "is ready", 2)
    me.shell("scancel", "--batch", "--signal=USR1", number)
    assert f"job {number}: TIMEOUT" in me("logs", number, "--follow").stderr
    assert re.findall(r"0 got (\w+)\n(?:.*\n)*?rank 0 saved", log_of(me, number)) == ["SIGTERM", "SIGUSR1"]
    assert as_if_forgotten(me, number)["exit_code"] == 124


def test_preemption_requeues_and_cancelling_does_not(me):
    number = submitted(me, "--partition=spare", "--gpus=4", "--requeue=5", "--", *SAVER, "0")
    await_log(me, number, "is ready")
    me.shell("sbatch", "--nodelist=n2", "--gres=gpu:4", "--output=/dev/null", "--wrap=true")
    await_log(me, number, "is ready", 2)
    me("jobs", "--cancel", number)
    await_log(me, number, "was stopped: CANCELLED")
    assert as_if_forgotten(me, number)["state"] == await_end(me, number)["state"] == "CANCELLED"
    assert log_of(me, number).count("saved") == 2


@pytest.mark.parametrize(("command", "code"), [("exit 0", 0), ("exit 3", 3), ("kill -9 $$", 137)])
def test_a_job_that_ends_by_itself_is_not_requeued(me, command, code):
    said = me(*UNCHECKED, "--requeue=2", "--wait", "--", "sh", "-c", command, code=code)
    assert said.stdout.count("starts run") == 1
    assert ("when memory runs out" in said.stderr) == (code == 137)
