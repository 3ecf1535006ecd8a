import json
import re
import shutil

import pytest

from tests.support.released import RELEASED
from tests.support.user import REPOSITORY, User
from torchkiln.lock import store
from torchkiln.lock.plan import plan_lock
from torchkiln.project.request import LockRequest
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import InputError


def edited(flavor, file, old, new):
    texts = dict(store.read_lock(STARTER / flavor, flavor).texts)
    for name in file.split():
        assert old in texts[name]
        texts[name] = texts[name].replace(old, new)
    return texts


@pytest.mark.parametrize(("flavor", "source"), [("cpu", "conda-forge"), ("cu118", "conda-forge"), ("cu121", "pypi")])
def test_the_starter_locks_are_fresh_and_complete(project, flavor, source):
    plan = plan_lock(project, LockRequest(flavor=flavor))
    assert not plan.stale_reason
    assert plan.existing.record.source == source
    assert list(plan.existing.record.torch) == ["torch", "torchvision", "torchaudio"]
    assert all(len(package.sha256) == 64 for package in (*plan.existing.conda, *plan.existing.record.pip))
    assert all(package.url.startswith("${CONDA_CHANNEL_ALIAS}/") for package in plan.existing.conda)


@pytest.mark.parametrize(
    ("flavor", "file", "old", "new", "cause"),
    [
        ("cu118", "conda-lock.yml", "pytorch-2.5.1-cuda118", "pytorch-2.5.1-cpu_mkl", "is not conda-forge's cu118"),
        ("cu121", "lock.json requirements.txt", "2.4.1", "2.5.1", "torch 2.5.1 is not pypi's cu121 build"),
        ("cu121", "lock.json requirements.txt", "0.19.1", "0.18.1", "torchvision 0.18.1 does not go with torch"),
        ("cu121", "conda-lock.yml", "- name: numpy", "- name: pytorch", "two copies of torch"),
        ("cu121", "requirements.txt", "torch==2.4.1", "torch==2.4.0", r"not what lock.json records \(x/requirements"),
        ("cu121", "lock.json", '"format": 1', '"format": 4', "has format 4; this torchkiln reads formats up to 3"),
        ("cu121", "lock.json", '"format": 1', '"format": 2, "platform": "z"', "is for z, a platform that this"),
        ("cpu", "conda-lock.yml", "sha256: ", "sha256: x", "no valid sha256"),
        ("cpu", "conda-lock.yml", "- name: python\n", "- name: gone\n", "do not belong together"),
        ("cpu", "conda-lock.yml", "    python_abi: 3.10.*\n", "", r"is not the file .* \(x/conda-lock.yml:\d+\)"),
        ("cpu", "lock.json", '"glibc"', '"other"', "damaged: glibc"),
    ],
)
def test_a_wrong_lock_is_refused(flavor, file, old, new, cause):
    with pytest.raises(InputError, match=cause):
        store.parse_lock(edited(flavor, file, old, new), "x")


def test_a_write_that_is_cut_short_leaves_one_whole_lock(tmp_path):
    old, new = (store.read_lock(STARTER / name, name) for name in ("cpu", "cu121"))
    store.write_lock(tmp_path, old)
    shutil.copytree(STARTER / "cu121", tmp_path / ".draft")
    assert store.read_lock(tmp_path, "x").texts == old.texts
    (tmp_path / ".draft").rename(tmp_path / ".ready")
    (tmp_path / ".ready/conda-lock.yml").replace(tmp_path / "conda-lock.yml")
    assert store.read_lock(tmp_path, "x").texts == new.texts
    store.write_lock(tmp_path, old)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(store.FILES)


def test_a_users_own_file_is_never_overwritten(user):
    mine = user.write("envs/cpu/requirements.txt", "mine\n")
    assert "is in the way" in user("lock", "--flavor", "cpu", "--upgrade", code=2).stderr
    assert mine.read_text() == "mine\n"


def test_the_starter_is_copied_and_then_gives_way_to_the_users_file(user):
    assert "would be" not in user("lock", "--flavor", "cpu", "--dry-run").stdout
    assert not user.snapshot()
    assert "the starter and its locks were copied" in user("lock", "--flavor", "cpu").stderr
    assert json.loads((user.folder / "envs/cu121/lock.json").read_text())["source"] == "pypi"
    user.write("requirements.txt", "torch\n")
    said = user("lock", "--flavor", "cpu", "--check", code=5).stderr
    assert "spec: requirements.txt (passed over: envs/environment.yml)" in said


@pytest.mark.parametrize(
    ("name", "cause"), [("python", "lacks python 3.10"), ("openssl", "which .* needs"), ("tqdm", "spec names")]
)
def test_a_released_lock_that_lost_an_entry_is_refused(user, name, cause):
    user.copy(RELEASED / "project")
    path = user.folder / "envs/cpu/conda-lock.yml"
    path.write_text(re.sub(rf"(?m)^- name: {name}\n(  .*\n)+", "", path.read_text()))
    said = user("lock", "--flavor", "cpu", "--check", code=2).stderr
    assert re.search(f"do not belong together: .*{cause}.*\nhint: restore it", said)


def test_locked_writes_nothing_under_envs(user):
    user("export", "--flavor", "cpu", "--locked")
    assert not (user.folder / "envs").exists()
    user("lock", "--flavor", "cpu")
    user.write("other.yml", (user.folder / "envs/environment.yml").read_text())
    before = user.snapshot("envs")
    user("export", "--flavor", "cpu", "--locked", "--spec", "other.yml")
    assert user.snapshot("envs") == before
    assert (user.folder / "out/.gitignore").read_text().endswith("\n*\n")


def test_a_project_keeps_its_starter_while_that_has_what_its_package_requires(user):
    user("lock", "--flavor", "cpu")
    user.write("pyproject.toml", '[project]\nname = "a"\ndependencies = ["torch"]\n')
    assert "up to date" in user("lock", "--flavor", "cpu", "--check").stdout


def test_a_clone_of_this_repository_builds_the_starter():
    said = User(REPOSITORY)("lock", "--flavor", "cpu,cu118,cu121", "--check").stderr
    assert set(said.splitlines()) == {"spec: envs/environment.yml"}


@pytest.mark.parametrize(("flavor", "triton"), [("cpu", None), ("cu118", "3.1.0"), ("cu121", "3.0.0")])
def test_each_cuda_starter_has_its_torchs_triton(flavor, triton):
    assert User(REPOSITORY).read_lock(flavor).versions.get("triton") == triton


def test_the_committed_locks_are_fresh_in_a_clone_that_another_torchkiln_looks_at(user):
    for name in ("envs", "src"):
        shutil.copytree(REPOSITORY / name, user.folder / name)
    shutil.copy(REPOSITORY / "pyproject.toml", user.folder)
    locks = user.json("lock", "--flavor=cpu,cu118,cu121", "--check")["locks"]
    assert {lock["status"] for lock in locks} == {"up to date"}
