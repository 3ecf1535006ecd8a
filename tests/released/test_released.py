"""What users stored with the first release, and the programs that they wrote against it, keep working."""

import json
import sys

import pytest

from tests.support.released import RELEASED, released_user
from torchkiln.image.manifest import Manifest
from torchkiln.system.records import parse_record

INTERFACE = """
import json
from torchkiln.cli import collection
print(json.dumps({
    name: {a.name: [a.kind.__name__, a.default, a.positional] for a in collection[name].get_arguments()}
    for name in collection.task_names
}))
"""


@pytest.fixture
def old(user, tmp_path):
    """The first release, in the same folder as `user`, who has a copy of the released project."""
    user.copy(RELEASED / "project")
    return released_user(user.folder, tmp_path / "site", **user.env)


def key_paths(value, path=""):
    """Every key in some JSON, with the keys that lead to it."""
    if isinstance(value, dict):
        return {each for key, item in value.items() for each in (f"{path}/{key}", *key_paths(item, f"{path}/{key}"))}
    return {each for item in value for each in key_paths(item, path)} if isinstance(value, list) else set()


def test_every_command_keeps_its_options_and_their_defaults(user, old, tmp_path):
    then = json.loads(user.shell(sys.executable, "-c", INTERFACE, PYTHONPATH=str(tmp_path / "site")).stdout)
    now = json.loads(user.shell(sys.executable, "-c", INTERFACE).stdout)
    assert len(then) == 20
    then["build"]["format"][1] = ""  # which is a SIF, unless the site's profile names another runtime
    for command, options in then.items():
        assert now[command].items() >= options.items(), command


@pytest.mark.parametrize(
    "arguments",
    [
        "flavors --site explorer",
        "lock --flavor cpu --check",
        "lock --flavor cu121 --dry-run",
        "build --flavor cpu --dry-run",
        "export --flavor cpu --dry-run",
        "compare cpu cpu",
        "clean --builds --dry-run",
        "init --site lumi --dry-run",
        "download --model a/b --dry-run",
    ],
)
def test_json_keeps_its_keys(user, old, arguments):
    assert key_paths(user.json(*arguments.split())) >= key_paths(old.json(*arguments.split())) != set()


@pytest.mark.parametrize("name", ["cpu", "vendored"])
def test_a_lock_is_still_fresh_and_is_left_as_it_is(user, old, name):
    before = user.snapshot()
    assert user.json("lock", "--flavor", "cpu", "--name", name)["locks"][0]["status"] == "up to date"
    assert user.snapshot() == before


def test_a_manifest_opens_whole():
    text = (RELEASED / "manifest.json").read_text()
    assert parse_record(Manifest, text, "manifest.json", "").to_json() == text


def test_a_result_is_compared_and_drawn(user, old):
    [stored] = (json.loads(path.read_text()) for path in user.folder.glob("results/*.json"))
    rows = user.json("compare", "cpu", "cpu")["rows"]
    assert [row["a"]["median_s"] for row in rows] == [each["median_s"] for each in stored["measurements"]]
    # The first release drew with matplotlib, which is no longer installed, so its keys are written out here.
    assert user.json("report", "--dry-run") == user.json("report")
    assert user.json("report") == {"path": "results/report.html", "results": 1, "skipped": []}


@pytest.mark.slow
def test_a_job_record_is_listed_with_its_outcome(user, old, slurm):
    record = json.loads((user.folder / "logs/.jobs/1.json").read_text())
    # The tests' own cluster has had a job 1 too.
    user.write("logs/.jobs/1.json", json.dumps(record | {"id": "900001"}))
    user.write(record["log"], (user.folder / record["log"]).read_text().replace("job 1 ", "job 900001 "))
    [job] = user.json("jobs", SLURM_CONF=slurm)["jobs"]
    assert job.items() >= (record | {"id": "900001", "state": "COMPLETED", "exit_code": 0}).items()
