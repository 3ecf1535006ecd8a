import re
import sys
import zipfile

import pytest

from tests.support.user import REPOSITORY
from torchkiln.cli import collection


@pytest.mark.parametrize("name", collection.task_names)
def test_help(user, name):
    text = user(name, "--help").stdout
    assert text.startswith(f"Usage: torchkiln {name} ")
    assert re.search(rf"Examples?:\n  torchkiln {name}\b", text)


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("build --spec gone.yml", 2, "cannot read gone.yml"),
        ("build --flavor cu12", 2, "unknown flavor"),
        ("build --flavor cpu --format tar", 2, "--format cannot be 'tar'"),
        ("build --flavor cpu --name ../x", 2, "cannot be a name"),
        ("build --flavor rocm --locked", 5, "there is none yet"),
        ("lock --flavor cpu --spec gone.yml", 2, "cannot read gone.yml"),
        ("lock --flavor cpu --as-of yesterday", 2, "YYYY-MM-DD"),
        ("lock --flavor cpu --source conda", 2, "did you mean"),
        ("inspect cpu", 2, "there is no image 'cpu'"),
        ("run --image cpu", 1, "no command to run"),
        ("bench", 1, "either --image or --python"),
        (f"bench --python {sys.executable} --threads many", 2, "not a number of threads"),
        (f"bench --python {sys.executable}", 6, "torch cannot be imported"),
        ("compare a b", 2, "a has no result"),
        ("compare a b --fail-slower much", 2, "--fail-slower cannot be 'much'"),
        ("submit --image cpu", 1, "either a command"),
        ("submit --image cpu --time soon -- x", 2, "--time cannot be 'soon'"),
        ("submit --image cpu --sbatch=--time=5 -- x", 2, "use --time"),
        ("submit --image cpu --after 5;x -- x", 2, "--after cannot be"),
        ("flavors --site fronterra", 2, "did you mean frontera"),
        ("build --flavor cu130 --site explorer", 2, "no code for the v100"),
        ("build --flavor cu121 --site setonix", 2, "--flavor rocm"),
        ("build --flavor rocm --site lumi --compress zstd", 2, "cannot open zstd"),
        ("submit --image cpu --stop-if-idle 0 -- x", 2, "--stop-if-idle cannot be '0'"),
        ("submit --image cpu --stop-if-idle 5 --no-watch -- x", 1, "does not go with --no-watch"),
        ("explain", 2, "no job has been submitted"),
        ("logs --tail many", 2, "--tail cannot be 'many'"),
        ("jobs --cancel 5", 2, "not submitted from here"),
        ("download --model a/b/c", 2, "cannot be a model's name"),
        ("report", 2, "there is no result"),
    ],
)
def test_bad_input_gets_a_cause_a_remedy_and_its_code(user, arguments, code, cause):
    done = user(*arguments.split(), code=code)
    assert cause in done.stderr
    assert "\nhint: " in done.stderr
    assert not done.stdout
    assert not user.snapshot()


def test_flavors(user):
    flavors = {row["name"]: row for row in user.json("flavors")["flavors"]}
    assert list(flavors) == ["cpu", "cu118", "cu121", "cu124", "cu126", "cu128", "cu129", "cu130", "cu132", "rocm"]
    assert (flavors["cu121"]["torch"], flavors["cu121"]["pypi"]) == (["2.1.0", "2.5.1"], ["2.1.0", "2.4.1"])
    assert "rocm6.2 " in user("flavors", "--all").stdout


def test_a_dry_run_changes_nothing(user):
    assert "would copy the starter and build out/builds/cpu-" in user("build", "--flavor", "cpu", "--dry-run").stdout
    assert not user.snapshot()


def test_the_collection_works_in_a_users_own_tasks(user):
    user.write("tasks.py", "from torchkiln.cli import collection as ns\n")
    assert "unknown flavor" in user.shell(sys.executable, "-m", "invoke", "build", "--flavor", "x", code=2).stderr


@pytest.mark.slow
def test_the_wheel_holds_the_data_and_nothing_else(user):
    user.shell(sys.executable, "-m", "uv", "build", "-q", "--system-certs", "--out-dir", ".", REPOSITORY)
    names = zipfile.ZipFile(next(user.folder.glob("*.whl"))).namelist()
    data = {name.removeprefix("torchkiln/data/") for name in names if name.startswith("torchkiln/data/")}
    on_disk = {
        str(path.relative_to(REPOSITORY))
        for pattern in ("bench/**/*.py", "containers/**/*", "envs/*.yml", "envs/cpu/*", "envs/cu1[12][18]/*")
        for path in REPOSITORY.glob(pattern)
        if path.is_file()
    }
    assert data == on_disk
    assert all(name.startswith("torchkiln") for name in names)
