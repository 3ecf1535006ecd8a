"""A day's work in one image: the user's own package, settings that are said once, and wrappers."""

import json
import shutil
import signal
import subprocess

import pytest

from tests.support.slurm import JOB
from tests.support.user import User

pytestmark = pytest.mark.slow

AWKWARD = "a, b  $(touch ran) `x` $HOME \"q\" 'r' \\n é"
SHOW = "import json, os; print(json.dumps([*map(os.environ.get, ('A', 'B', 'PYTHONPATH')), open('/far/f').read()]))"


def within(user, subfolder):
    return User(user.folder / subfolder, **user.env)


def test_the_package_is_imported_from_the_working_copy(mine):
    mine.write("src/finetune/new.py", "ANSWER = 42")
    code = (
        "import os; os.chdir('/'); import finetune.new as n, importlib.metadata as m;"
        "print(n.ANSWER, m.version('fine-tune'), *m.entry_points(group='finetune.tasks').names)"
    )
    done = within(mine, "configs")("run", "--", "python", "-c", code)
    assert (done.stdout, done.stderr) == ("42 0.3 first\n", "")
    assert mine("run", "--", "tune", code=3).stdout.startswith("tuned")
    assert "reuse" in mine("build", "--flavor", "cpu", "--dry-run").stdout
    (mine.folder / "src/finetune/new.py").unlink()


def test_a_plain_apptainer_finds_it_too(mine):
    words = within(mine, "configs")("run", "--dry-run", "--", "true").stdout
    start = words.partition(" env TORCHKILN_PROJECT")[0].partition(" env 'TORCHKILN_PROJECT")[0]
    assert start != words
    assert mine.shell("sh", "-c", f"{start} tune", code=3).stdout.startswith("tuned")


def test_a_new_script_makes_the_image_stale(mine):
    before = (mine.folder / "pyproject.toml").read_text()
    mine.write("pyproject.toml", before + 'scripts.other = "finetune.cli:main"\n')
    said = mine("run", "--", "true").stderr
    mine.write("pyproject.toml", before)
    assert "the project's own package has changed" in said


def test_only_the_lock_and_the_records_show_in_git(mine):
    mine("submit", "--script-only", "--", "true")
    assert mine.shell("git", "status", "--porcelain", "--", ".", ":!*__pycache__*").stdout == "?? .runs/\n?? envs/\n"


def test_values_arrive_as_they_are_written(mine, far_away, tmp_path):
    data = far_away / "a, b $(x)"
    data.mkdir()
    (data / "f").write_text("data")
    mine.write(
        "torchkiln.toml", f"binds = [{json.dumps(f'{data}:/far:ro')}]\n[env]\nA = {json.dumps(AWKWARD)}\nB = '1'\n"
    )
    flags = ("--env", "B=two\nlines=2", "--env=PYTHONPATH=/x")
    try:
        mine.write("job.sh", mine("submit", "--script-only", "--no-check", *flags, "--", "python", "-c", SHOW).stdout)
        mine("wrap", "--output", tmp_path / "w", *flags)
        mine.write("bin/srun", '#!/bin/sh\nwhile [ "$1" != bash ]; do shift; done\nexec "$@"\n').chmod(0o755)
        printed = [
            mine("run", *flags, "--", "python", "-c", SHOW, A="mine").stdout,
            mine("shell", *flags, "--", "python", "-c", SHOW, SLURM_JOB_ID=str(JOB), SLURMD_NODENAME="n").stdout,
            mine.shell("sh", "-c", "PATH=$PWD/bin:$PATH bash job.sh | head -1", SLURM_JOB_ID=str(JOB)).stdout,
            mine.shell(tmp_path / "w/bin/python", "-c", SHOW).stdout,
        ]
    finally:
        mine.shell("rm", "-rf", "torchkiln.toml", "job.sh", "bin")
    assert list(map(json.loads, printed)) == [[AWKWARD, "two\nlines=2", "/x", "data"]] * 4
    assert not (mine.folder / "ran").exists()


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--bind=/no/such", "/no/such does not exist"),
        ("--bind=/tmp:relative", "is not a bind"),
        ("--env=A", "--env cannot be 'A'"),
        ("--env=A B=1", "cannot be a variable's name"),
        ("--image=cpi", "did you mean cpu?"),
        ("--image=cpu~9", "there is no cpu~9"),
    ],
)
def test_a_wrong_flag(mine, flag, words):
    assert words in mine("run", flag, "--", "true", code=2).stderr


@pytest.fixture(scope="module")
def wrappers(mine):
    assert "tune" in mine.json("wrap", "--output", "my env")["programs"]
    return mine.folder / "my env/bin"


def test_a_wrapper_is_its_own_sys_executable(mine, wrappers, tmp_path):
    again = "import subprocess as s, sys; sys.exit(s.call([sys.executable, '-c', sys.argv[1]], env={}))"
    inner = "import sys, finetune; print(input(), sys.executable, sys.prefix); sys.exit(7)"
    done = User(tmp_path).shell(wrappers / "python", "-c", again, inner, stdin="piped", code=7, PYTHONPATH="/x")
    assert (done.stdout, done.stderr) == (f"piped {wrappers}/python /opt/env\n", "")
    activated = mine.shell("bash", "-c", '. "$0/activate"; tune; deactivate; tune', wrappers, code=127)
    assert activated.stdout == f"tuned {wrappers}/python\n"


@pytest.mark.thorough
def test_the_wrappers_of_a_plain_environment_keep_the_hosts_path(mine, tmp_path):
    mine("build", "--flavor", "cpu", "--format", "env", "--no-check")
    mine("wrap", "--image", "cpu:env", "--output", tmp_path / "plain")
    code = "import os, sys, finetune; print(sys.executable, *os.environ['PATH'].split(':')[-2:])"
    done = mine.shell(tmp_path / "plain/bin/python", "-c", code, PATH=f"/usr/bin:{tmp_path}/plain/bin:/bin")
    # A subprocess goes on although the spec has changed since its program started.
    spec = (mine.folder / "pyproject.toml").read_text()
    edit = "import os, sys; open('pyproject.toml', 'w').close(); os.execl(sys.executable, 'python', '-V')"
    mine.shell(tmp_path / "plain/bin/python", "-c", edit)
    mine.write("pyproject.toml", spec)
    refused = mine("run", "--image", "cpu:env", "--bind", f"{tmp_path}:/far", "--", "true", code=2).stderr
    (mine.folder / "out/cpu.env").unlink()
    assert "a plain environment has no mounts" in refused
    assert done.stdout == f"{tmp_path}/plain/bin/python /usr/bin /bin\n"


def test_a_signal_reaches_the_wrapped_program(wrappers):
    code = "import signal as s, time; s.signal(15, lambda *_: exit(9)); print(flush=True)\nwhile 1: time.sleep(0.1)"
    with subprocess.Popen([wrappers / "python", "-c", code], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGTERM)
        assert child.wait() == 9


def test_a_users_own_environment_is_not_overwritten(mine, tmp_path):
    python = User(tmp_path).write("bin/python", "mine")
    assert "is in the way" in mine("wrap", "--output", tmp_path, code=2).stderr
    assert python.read_text() == "mine"


@pytest.mark.thorough
def test_wrappers_follow_a_new_package(mine, wrappers):
    within(mine, "src")("add", "tabulate==0.9.0")
    mine("build", "--flavor", "cpu", "--no-check")
    assert "Usage: tabulate" in mine.shell(wrappers / "tabulate", "--help").stdout
    [added] = mine.json("diff", "cpu~1", "cpu")["packages"]
    assert (added["name"], added["a"], added["b"]) == ("tabulate", None, "0.9.0")
    assert added["b_bytes"] > 100_000
    assert mine.json("diff", "envs/cpu", "cpu")["same"]
    mine("remove", "tabulate")
    assert mine.json("build", "--flavor", "cpu", "--no-check")["builds"][0]["reused"]
    assert not (wrappers / "tabulate").exists()
    assert mine.json("diff", "cpu~1", "cpu")["packages"][0]["b"] is None


@pytest.mark.thorough
def test_an_included_project_works_from_any_folder(mine, tmp_path):
    def record():
        return mine.json("build", "--flavor", "cpu", "--no-check", "--include-project")["builds"][0]["project"]

    mine.write(".env", "TOKEN=secret")
    mine.write(".git/info/exclude", "local_settings.py\n")
    mine.write("src/finetune/local_settings.py", "TOKEN = 'secret'")
    assert [*map(record().get, ("included", "commit", "clean"))] == [True, mine.commit, True]
    mine.write("src/finetune/draft.py", "")
    assert record()["clean"] is False
    assert "has its own copy of the code" in mine("run", "--", "true").stderr
    other = User(tmp_path)
    shutil.copy(mine.folder / "out/cpu.sif", tmp_path / "given.sif")
    listing = "import os, finetune.draft as d; print(d.__file__, *sorted(os.listdir('/opt/env/project')))"
    assert other.python("given.sif", listing) == "/opt/env/project/src/finetune/draft.py configs pyproject.toml src"
    assert (
        "local_settings.py" not in other("run", "--image=given.sif", "--", "ls", "/opt/env/project/src/finetune").stdout
    )
    assert other.json("verify", "given.sif").items() >= {"same": True, "method": "bytes"}.items()
