"""Arrays, snapshots and logs, on a real Slurm with a real image."""

import shutil

import pytest

from tests.support.slurm import UNCHECKED, as_if_forgotten, await_end, log_of, submitted
from tests.support.user import git_repository

pytestmark = pytest.mark.slow


def test_an_array_runs_a_line_in_each_task_and_names_the_failed(me):
    lines = [f"echo {n} is $SLURM_ARRAY_TASK_ID; exit {n // 2}" for n in range(4)]
    me.write("lines.txt", "\n".join(["# a sweep", *lines]))
    ended = me.json(*UNCHECKED, "--array", "0-3%2", "--each", "lines.txt", "--wait", code=1)
    number = ended["id"]
    assert (ended["tasks"], ended["failed_tasks"]) == ({"COMPLETED": 2, "FAILED": 2}, "2-3")
    assert "\n3 is 3\n" in log_of(me, f"{number}_3")
    assert as_if_forgotten(me, number)["reason"] == "2 completed, 2 failed; to repeat the failed: --array 2-3"
    assert me("logs").stdout.count("==> logs/") == 4
    assert me("logs", f"{number}_1").stdout == log_of(me, f"{number}_1")


def test_an_array_that_is_cancelled_while_it_waits(me):
    number = submitted(me, "--array=1-9:2", "--sbatch=--hold", "--", "true")
    assert "no log yet" in me("logs", number).stderr
    assert me.json("jobs", "--cancel", f"{number}_9")["jobs"][0]["tasks"] == {"PENDING": 4, "CANCELLED": 1}
    assert me.json("jobs", "--cancel", number)["jobs"][0]["tasks"] == {"CANCELLED": 5}
    assert as_if_forgotten(me, number)["state"] == "CANCELLED"


TRAIN = """import pathlib, sys, helper, mine.part
here = pathlib.Path(__file__).parent
assert here.samefile(pathlib.Path(helper.__file__).parent)
seen = ["old", helper.AGE, mine.part.AGE, open("config.yaml").read(), (here / "data.bin").stat().st_size]
(here / "output").mkdir(exist_ok=True)
(here / "output" / sys.argv[1]).write_text(str(seen))
"""


def test_a_snapshot_runs_the_code_as_it_was(me):
    files = {"helper.py": "AGE = 'committed'", "src/mine/part.py": "AGE = 'old'", "config.yaml": "old"}
    scripts = {"train.py": TRAIN, "gone.py": TRAIN, "go.sh": "python train.py edited; python gone.py removed"}
    commit = git_repository(me.folder, files | scripts | {".gitignore": "/*.json\n"})
    try:
        me.write("helper.py", "AGE = 'old'")
        me.write("data.bin", "1")
        number = submitted(me, "--sbatch=--hold", "--", "sh", "go.sh")
    finally:
        shutil.rmtree(me.folder / ".git")
    for name in ("train.py", "helper.py", "config.yaml", "go.sh", "data.bin"):
        me.write(name, "edited")
    for name in ("gone.py", "src/mine/part.py"):
        (me.folder / name).unlink()
    me.shell("scontrol", "release", number)
    end = await_end(me, number)
    assert (end["state"], end["commit"], end["clean"]) == ("COMPLETED", commit, False), log_of(me, number)
    assert {path.read_text() for path in me.folder.glob("output/*")} == {"['old', 'old', 'old', 'old', 6]"}
    assert len(list(me.folder.glob("output/*"))) == 2
    assert not (me.folder / end["snapshot"] / "data.bin").exists()
    assert f"at commit {commit[:12]} with changes" in log_of(me, number)
