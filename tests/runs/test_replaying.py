import re
import shutil

import pytest

from tests.runs.conftest import DECLARED
from tests.support.slurm import wait_until
from tests.support.user import User, git_repository
from torchkiln.runs.comparison import _paired

pytestmark = pytest.mark.slow
RANDOM = """\
import os, random, time
os.makedirs("result", exist_ok=True)
noise = random.random() / 1000
open("result/table.csv", "w").write(f"step,loss\\n1,{1 + noise}\\n")
open("result/state.json", "w").write('{"steps": 1, "runtime": %s}' % time.time_ns())
open("result/train.log", "w").write(str(noise))
"""


def states(report):
    return {each["path"]: each["state"] for each in report["runs"][0]["outputs"]}


def test_a_fresh_clone_replays_uncommitted_code_and_builds_the_image_again(author, tmp_path):
    author.write("helper.py", "from untracked import FACTOR\n")
    author.write("untracked.py", "FACTOR = 3\n")
    run = author.record(*DECLARED, "--env", "SHIFT=0.5", "--", "python", "main.py")
    (author.folder / "untracked.py").unlink()
    git_repository(author.folder, {"helper.py": "FACTOR = 9\n", "torchkiln.toml": "[env]\nSHIFT = '7'\n"})
    author.shell("git", "clone", "--quiet", ".", tmp_path / "clone")
    other = User(tmp_path / "clone", **author.env)
    assert "the input data is missing" in other("replay", run, code=2).stderr
    other.write("data/numbers.txt", "1\n3\n")
    assert "numbers.txt differs" in other("replay", run, code=2).stderr
    other.write("data/numbers.txt", "1\n2\n")
    before = author.snapshot("result")
    assert states(other.json("replay", run)) == {"result/sum.json": "same"}
    assert author.snapshot("result") == before
    assert not (other.folder / "result").exists()
    [built] = (other.folder / "out/builds").glob("*.sif")
    assert built.read_bytes() == (author.folder / "out/cpu.sif").read_bytes()
    said = other("clean", "--builds", TORCHKILN_CACHE=str(tmp_path / "idle cache"))
    assert f"recorded runs used out/builds/{built.name}" in said.stderr
    assert not list((other.folder / "out/replays").iterdir())


def test_values_that_differ_are_named_with_the_likely_causes(author):
    author.write("main.py", RANDOM)
    run = author.record(OMP_NUM_THREADS="1")
    report = author.json("replay", run, code=7, OMP_NUM_THREADS="3")
    [verdict] = report["runs"]
    assert [found["name"] for each in verdict["outputs"] for found in each["differences"]] == ["runtime", "row 2, loss"]
    assert states(report)["result/train.log"] == "skipped"
    assert "the number of threads differs: 1 -> 3" in verdict["causes"]
    assert "result/state.json" in author("replay", verdict["folder"], "--rtol", "0.01", code=7).stdout
    author("replay", verdict["folder"], "--rtol", "0.01", "--ignore", "*time")
    shutil.rmtree(author.folder / "result")
    assert "the original is gone" in author("replay", verdict["folder"], "--atol", "1", code=7).stdout
    assert "--rtol cannot be" in author("replay", run, "--rtol", "nan", code=2).stderr


def test_a_replay_never_reaches_the_originals(author, far_away):
    for name in ("linked", "bound", "plain"):
        (far_away / name).mkdir()
    (author.folder / "link").symlink_to(far_away / "linked")
    git_repository(author.folder, {"notes.md": "the link is tracked"})
    declared = ["link/a", far_away / "bound/b", far_away / "plain/c", author.folder / "d"]
    seen = ["link/a", "/inside/b", far_away / "plain/c", author.folder / "d", "e", "/inside/undeclared"]
    write = 'for path; do echo "$$ $(date +%N)" >"$path"; done; true'
    options = [*(f"--writes={path}" for path in declared), "--bind", f"{far_away}/bound:/inside"]
    run = author.record(*options, "--", "sh", "-c", write, "sh", *seen)
    paths = [author.folder / path for path in (*declared, "e", far_away / "bound/undeclared")]
    before = [path.read_text() for path in paths]
    assert list(states(author.json("replay", run, code=7)).values()) == ["different"] * 4
    assert [path.read_text() for path in paths] == before


def test_another_exit_code_is_a_difference_and_a_bind_shows_an_undeclared_input(author):
    run = author.record("--writes", "result", "--", "python", "main.py")
    done = author.shell(*author.program, "replay", run, code=7)
    assert "missing    result/sum.json\nthe replay ended with exit code 1" in done.stdout
    author("replay", run, "--bind", "data")


def test_an_output_that_another_run_lists_too_is_missing_until_a_replay_has_made_it(author):
    # data/ is not declared, so a replay neither waits nor writes result/lost.
    waiting = "[ ! -e data ] || { touch waiting; until [ -e result/a ]; do sleep 0.1; done; }; mkdir -p result"
    with author.started("run", "--writes", "result", "--", "sh", "-c", f"{waiting}; echo b >result/b") as beside:
        wait_until((author.folder / "waiting").exists)
        writing = "mkdir -p result; [ ! -e data ] || echo lost >result/lost; echo a >result/a"
        run = author.record("--writes", "result", "--", "sh", "-c", writing)
        other = beside.stderr.read().split()[-1]
    first = author.json("replay", other, code=7)
    assert states(first) == {"result/a": "missing", "result/b": "same", "result/lost": "missing"}
    said = author("replay", run, code=7).stdout
    assert f"missing    result/lost (listed by {other} too" in said
    assert f"run {run} is not shown to be the same" in said
    again = author.json("replay", first["runs"][0]["folder"], code=7)
    assert states(again) == {"result/a": "skipped", "result/b": "same", "result/lost": "missing"}

    # A run with no recorded end is not known to overlap.
    outcome = author.folder / f".runs/{run}.outcome"
    ended = re.search(r"ended \d+\n", outcome.read_text())[0]
    outcome.write_text(outcome.read_text().replace(ended, ""))
    assert states(author.json("replay", first["runs"][0]["folder"], code=7)) == states(first)


def test_outputs_with_a_date_in_their_names_are_paired():
    old, new = ["a", "v1/m", "step-1", "step-2"], ["a", "v22/m", "step-3", "b"]
    pairs = {("a", "a"), ("v1/m", "v22/m"), ("step-1", ""), ("step-2", ""), ("", "step-3"), ("", "b")}
    assert set(_paired(dict.fromkeys(old), dict.fromkeys(new))) == pairs
