"""Slurm's commands inside an image, on the real test Slurm."""

import os
import re
from pathlib import Path

import pytest

from tests.support.slurm import UNCHECKED, await_end, await_log, listed, log_of, wait_until
from tests.support.wheels import wheel
from torchkiln.runs.store import Store

SCRIPT = """\
#!/usr/bin/env bash
#SBATCH --job-name "my job" --nodes=2 --ntasks-per-node=1
#SBATCH --output=out-%j.txt --error=err-%j.txt
echo "$1 $TOKEN $EXPORTED $PYTHONPATH $(cat /far/file)"
srun --label /opt/env/bin/python -c 'import mine, os; print(mine.VALUE, os.environ["SLURMD_NODENAME"])' | sort
echo oops >&2
exit 5
"""
SAVER = """\
import signal, time
def save(*_):
    time.sleep(2)
    print("saved", flush=True)
    raise SystemExit(1)
signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
time.sleep(200)
"""


@pytest.fixture
def insider(slurm, tiny, tmp_path):
    user = tiny(tmp_path / "my pro'ject")
    user.env["SLURM_CONF"] = slurm
    user.inside = lambda script, *flags, **options: user("run", *flags, "--", "sh", "-c", script, **options)
    return user


def test_commands_behave_as_the_hosts(insider):
    script = """
        export SINFO_FORMAT='%P and "%D"'; sinfo --noheader
        scontrol show job 999999; echo "code $?"
        echo 'show hostnames a[1-2]' | scontrol
        printf 'one\\ntwo\\n' | while read -r line; do squeue --noheader --name "$line"; echo "$line"; done
        sbatch missing.sh; echo true | sbatch; sbatch --version; sbatch --wrap true extra; sbatch --time; echo "code $?"
        echo piped | srun -n 1 -J 'a b' cat; srun --ntasks 1 sh -c 'exit 7' 2>/dev/null; echo "code $?"
    """
    on_the_host, inside = insider.shell("sh", "-c", script), insider.inside(script)
    assert (inside.stdout, inside.stderr) == (on_the_host.stdout, on_the_host.stderr)
    assert "two\n" in inside.stdout


def test_only_slurms_commands_pass_and_nothing_is_left(insider):
    script = """
        for n in $(seq 30); do sinfo >/dev/null & done; wait
        . /.torchkiln-slurm/client; (kiln_call_slurm /.torchkiln-slurm touch made); echo "code $?"
        ls /.torchkiln-slurm | grep -c call; stat -c %a /.torchkiln-slurm
        awk '$5 == "/.torchkiln-slurm" { print $4 }' /proc/self/mountinfo
    """
    *said, mounted = insider.inside(script).stdout.splitlines()
    assert said == ["code 2", "0", "700"]
    assert not (insider.folder / "made").exists()
    wait_until(lambda: not Path("/tmp", Path(mounted).name).exists(), 5)


def test_a_host_with_no_slurm_gives_the_image_none(insider, tmp_path):
    (tmp_path / "bin").mkdir()
    for program in Path("/usr/bin").iterdir():
        if program.name not in ("sbatch", "srun"):
            (tmp_path / "bin" / program.name).symlink_to(program)
    assert insider.inside("command -v squeue srun || echo none", PATH=str(tmp_path / "bin")).stdout == "none\n"


def test_a_script_runs_in_the_same_image_with_the_same_mounts_and_code(insider, far_away):
    insider.write(far_away / "file", "bound")
    insider.write("mine.py", "VALUE = 'as submitted'\n")
    insider.write("job.sh", SCRIPT)
    flags = ("--bind", f"{far_away}:/far", "--env", "TOKEN=given")
    number = insider.inside("EXPORTED=too PYTHONPATH=/x sbatch -H --parsable job.sh 'a b'", *flags).stdout.strip()
    insider.write("mine.py", "VALUE = 'edited'\n")
    assert (listed(insider, number)["name"], listed(insider, number)["state"]) == ("my job", "PENDING")
    insider.shell("scontrol", "release", number)
    assert await_end(insider, number)["exit_code"] == 5
    printed = "a b given too /x bound\n0: as submitted n1\n1: as submitted n2\n"
    assert (insider.folder / f"out-{number}.txt").read_text() == printed
    assert re.match(f"(?s){printed}.*oops", insider("logs", number).stdout)
    assert insider.json("explain", number)["exit_code"] == 5
    [run] = insider.json("runs", number)["runs"]
    assert (run["command"], run["exit_code"]) == (["sbatch", "job.sh"], 5)
    assert "not recorded" in insider("replay", number, code=2).stderr


def test_a_jobs_record_has_what_its_caller_was_given(insider, server, far_away):
    server.publish("/simple", *wheel("addon", "1.0"))
    insider.write("requirements.txt", "torch==2.5.1\nipykernel\n")
    for name in ("input", "birds/wren"):
        insider.write(name, f"{name}\n")
    insider("pack", "birds")
    insider.write("job.sh", '#!/bin/sh\npython -c "import addon" && cat input packed/wren >result\n')
    flags = ["--reads=input", "--writes=result", "--data=birds.sqfs:packed", "--with=addon", f"--bind={far_away}:/far"]
    flags += ["--env=NOTE=it's\ntwo lines", "--env=DB_PASSWORD=on-the-flag"]
    insider.env["UV_DEFAULT_INDEX"] = f"{server.url}/simple"
    number = insider.inside("sbatch --parsable job.sh", *flags).stdout.strip()
    assert await_end(insider, number)["exit_code"] == 0
    ids = [run["id"] for run in insider.json("runs")["runs"]]
    caller, job = (insider.json("runs", each)["runs"][0] for each in ids)
    assert (job["job"], list(job["inputs"]), list(job["outputs"])) == (number, ["input", "birds.sqfs"], ["result"])
    for kind in ("inputs", "variables", "extras"):
        assert job[kind] == caller[kind]
    caller, job = (Store(insider.folder / ".runs").load(each).record for each in ids)
    assert (job.binds, job.data) == (caller.binds, caller.data)
    assert b"on-the-flag" not in b"".join((insider.snapshot(".runs") | insider.snapshot("logs")).values())


def test_a_job_submits_an_array_and_a_wrapper_submits_a_job(insider):
    inner = "sbatch --wait --array=1,3 -o task-%a --wrap 'srun python -c \"import sys; print(sys.prefix)\"'"
    insider(*UNCHECKED, "--wait", "--", "sh", "-c", inner)
    assert [(insider.folder / f"task-{n}").read_text() for n in (1, 3)] == ["/opt/env\n"] * 2
    assert insider.json("jobs")["jobs"][-1]["tasks"] == {"COMPLETED": 2}
    assert len(insider.json("runs")["runs"]) == 3

    insider("wrap", "--output", ".kiln")
    code = "import shlex, subprocess, sys; subprocess.run(['sbatch', '-Wo', 'wrapped', '--wrap', shlex.quote(sys.executable) + ' -V'])"  # noqa: E501
    insider.shell(".kiln/bin/python", "-c", code)
    assert (insider.folder / "wrapped").read_text().startswith("Python 3")


@pytest.mark.parametrize("start", ["", "srun "], ids=["in the script", "in a step"])
def test_a_program_saves_when_its_job_is_cancelled(insider, start):
    insider.write("saver.py", SAVER)
    number = insider.inside(f"sbatch --parsable --wrap '{start}python saver.py'").stdout.strip()
    wait_until(lambda: os.path.exists(insider.folder / f"logs/sbatch-{number}.log"))  # noqa: PTH110
    await_log(insider, number, "ready")
    insider.inside(f"scancel {number}")
    assert await_end(insider, number)["state"] == "CANCELLED"
    assert "saved" in log_of(insider, number)
