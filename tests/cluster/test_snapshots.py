"""A job runs the code as it was at submission. The jobs are real scripts, started here in a small real image."""

import os
import re
import shutil

import pytest

from tests.support.slurm import with_a_pretend_node
from tests.support.user import git_repository

pytestmark = pytest.mark.slow


@pytest.fixture
def user(tiny, tmp_path):
    return with_a_pretend_node(tiny(tmp_path / "a: project"))


def submit(user, *words):
    """Return the job's record, with the function that starts one run of it."""
    job = user.json("submit", "--no-check", *words)
    return job, lambda code=0, **env: user.shell("bash", job["script"], code=code, SLURM_JOB_ID=job["id"], **env)


def replace(user, name, text):
    """Save a file as editors do, under a new inode."""
    user.write(".saved", text).replace(user.folder / name)


@pytest.mark.parametrize("in_git", [True, False])
@pytest.mark.parametrize("python", ["python", "PYTHONPATH=. python", "env -i /opt/env/bin/python -s"])
@pytest.mark.thorough
def test_every_program_sees_the_code_as_it_was(user, in_git, python):
    files = {"train.py": "import helper; print(helper.AGE)", "helper.py": "AGE = 'old'", "configs/a.json": "old\n"}
    if in_git:
        git_repository(user.folder, {"prompt.txt": "old\n", ".gitignore": "out\n"})
    for name, text in (files | {"new.yaml": "old\n"}).items():
        user.write(name, text)
    _, run = submit(user, "--", "sh", "-c", f"{python} train.py; cat configs/a.json new.yaml" + " prompt.txt" * in_git)
    for name in (*files, "new.yaml", "prompt.txt"):
        replace(user, name, "edited")
    done = run()
    assert done.stdout.startswith("old\n" * (3 + in_git))
    assert "helper.py has changed since the job was submitted" in done.stderr


def test_an_edit_while_the_job_runs_reaches_neither_a_late_import_nor_a_later_line(user):
    user.write("lib/late.py", "print('old')")
    user.write("u.py", "import os; os.system('echo edited >lib/new; mv lib/new lib/late.py'); import lib.late")
    user.write("sweep", "PYTHONPATH=. python u.py\nPYTHONPATH=. python -c 'import lib.late'\ncat lib/late.py\n")
    job, run = submit(user, "--each", "sweep")
    run(SLURMD_NODENAME="here")
    last_lines = [user("logs", f"{job['id']}_{line}").stdout.splitlines()[-1] for line in (1, 2, 3)]
    assert last_lines == ["old", "old", "print('old')"]
    assert "has no task 4" in user("logs", f"{job['id']}_4", code=2).stderr


@pytest.mark.thorough
def test_linked_code_is_imported_as_it_was(user, tmp_path):
    for name in ("module.py", "package/__init__.py"):
        user.write(tmp_path / "outside" / name, "print('old')")
    for name in ("module.py", "package"):
        (user.folder / name).symlink_to(tmp_path / "outside" / name)
    _, run = submit(user, "--", "python", "-c", "import module, package")
    assert run().stdout.startswith("old\nold\n")
    for name in ("module.py", "package/__init__.py"):
        user.write(tmp_path / "outside" / name, "print('edited')")
    assert run(SLURM_RESTART_COUNT="1").stdout.startswith("old\nold\n")


def test_equal_snapshots_are_stored_once_and_a_mode_counts(user):
    script = user.write("go.sh", "#!/bin/sh\necho ran\n")
    first, again = (submit(user, "--", "./go.sh")[0] for _ in range(2))
    script.chmod(0o755)
    job, run = submit(user, "--", "./go.sh")
    assert first["snapshot"] == again["snapshot"] != job["snapshot"]
    assert run().stdout.startswith("ran\n")


@pytest.mark.parametrize("in_git", [True, False])
@pytest.mark.thorough
def test_outputs_land_in_the_working_folder_each_time_and_data_is_not_copied(user, in_git):
    data = {f"data/{number}.txt": "" for number in range(201)}
    git_repository(user.folder, data | {"scores.csv": "0", ".gitignore": "out\n"})
    if not in_git:
        shutil.rmtree(user.folder / ".git")
    outputs = ("confusion_matrix.json", "used.yaml", "run/config.yaml", "scores.csv")
    for number in "12":
        job, run = submit(user, "--", "sh", "-c", f"mkdir -p run; echo {number} | tee {' '.join(outputs)}")
        run()
        assert {(user.folder / name).read_text() for name in outputs} == {f"{number}\n"}
    assert not (user.folder / job["snapshot"] / "data").exists()


def test_without_a_snapshot_each_run_logs_the_code_that_it_finds(user):
    git_repository(user.folder, {"train.py": "print(1)", ".gitignore": "out\n"})
    job, run = submit(user, "--no-snapshot", "--", "python", "train.py")
    later = git_repository(user.folder, {"train.py": "print(2)"})
    done = run()
    assert (job["snapshot"], done.stdout[0]) == (None, "2")
    assert re.search(f"finds the code at commit {later[:12]}$", done.stderr, re.MULTILINE)


@pytest.mark.thorough
def test_clean_removes_the_snapshots_that_no_job_needs(user):
    jobs = []
    for text in "12":
        user.write("train.py", text)
        jobs.append(submit(user, "--env=TOKEN=x", "--", "true")[0])
    left = user.write("logs/.jobs/snapshots/.0123456789ab.77.part/code/a.py", "")
    user.write("../slurm/queue", f"{jobs[1]['id']}|PENDING|None\n")
    user("clean", "--builds", TORCHKILN_CACHE="../own-cache")
    assert [os.path.exists(user.folder / each) for each in (jobs[0]["snapshot"], jobs[1]["snapshot"], left)] == [  # noqa: PTH110
        *(False, True, False)
    ]
    assert len(list(user.folder.glob("logs/.jobs/env/*"))) == 1


@pytest.mark.thorough
def test_the_stand_in_for_scontrol_is_on_the_path_although_the_projects_path_has_a_colon(user):
    _, run = submit(user, "--", "sh", "-c", '"${PATH##*:}/scontrol" show 2>&1 || true')
    assert "only requeue works in an image" in run().stdout


def test_a_job_that_follows_another_reads_its_results(user):
    git_repository(user.folder, {"scores.csv": "old\n", ".gitignore": "out\n"})
    user.write("best_params.json", "old\n")
    user.write("show.sh", "cat best_params.json scores.csv")
    _, run = submit(user, "--after-any=7", "--", "sh", "show.sh")
    refused = user("submit", "--after-any=7", "--", "cat", "best_params.json", code=2).stderr
    assert "may be your settings, or a result" in refused
    for name in ("best_params.json", "scores.csv"):
        user.write(name, "new\n")
    assert run().stdout.startswith("new\nnew\n")


def test_a_folder_in_the_snapshot_does_not_hide_a_module_that_git_ignores(user):
    git_repository(user.folder, {"config/a.yaml": "", ".gitignore": "out\nconfig.py\n"})
    user.write("config.py", "print('the module')")
    assert submit(user, "--", "python", "-c", "import config")[1]().stdout.startswith("the module")
