"""The projects in tests/cases/repo, each locked for real with the bare command. Their torch comes from PyPI."""

import os
import sys
from datetime import date
from pathlib import Path

import pytest

from tests.support.conda_tools import certificates, conda_create
from tests.support.user import REPOSITORY, User, conda_side, pip_side

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

CASES = REPOSITORY / "tests/cases/repo"


@pytest.fixture
def case(tmp_path, request, toolchain):
    """A user who stands in the case that the test is named after, once its make.sh has run."""
    user = User(tmp_path / "project")
    user.copy(CASES / request.node.originalname.removeprefix("test_"))
    if (user.folder / "make.sh").exists():
        folders = [Path(sys.executable).parent, toolchain]
        folders += [request.getfixturevalue("pixi")] if (user.folder / "pixi.toml").exists() else []
        user.shell("bash", "make.sh", PATH=os.pathsep.join([*map(str, folders), os.environ["PATH"]]), **certificates())
    return user


@pytest.fixture
def pixi(tmp_path, toolchain):
    return conda_create(toolchain, tmp_path / "pixi", "pixi")


def locked(user, *options, flavor=None, python=None, has=(), lacks=()):
    """Lock, check what the lock has and lacks, and return it with what was said."""
    lock, said = user.lock(None, *options)
    assert lock.record.flavor == (flavor or lock.record.flavor)
    assert lock.python_series == (python or lock.python_series)
    assert {f"{name} {version}" for name, version in lock.versions.items()} >= set(has)
    assert not lock.versions.keys() & set(lacks)
    user("lock", "--check")
    return lock, said


@pytest.mark.parametrize("folder", sorted(CASES.iterdir()), ids=lambda folder: folder.name)
def test_every_case_has_a_test(folder):
    assert f"test_{folder.name}" in globals()


def test_as_of_last_commit(case):
    lock, said = locked(case, flavor="cu121", python="3.11", has=["torch 2.2.0", "timm 0.9.12", "numpy 1.26.4"])
    assert "as of 2024-02-15, the last commit to requirements.txt" in said
    assert "--as-of today" in said
    assert lock.record.as_of == date(2024, 2, 15)
    case.shell("git", "add", ".")
    case.shell("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-m", "Lock")
    case("lock", "--check")
    lock, _ = locked(case, "--as-of", "today")
    assert lock.versions["timm"].startswith("1.")
    assert lock.record.as_of is None


def test_companion_without_a_torch_bound(case):
    lock, said = locked(case, has=["torch 2.7.1"])
    assert lock.versions["torchcodec"].startswith(("0.4", "0.5"))
    assert lock.versions["ffmpeg"][0] in "4567"
    assert lock.versions["numpy"].startswith("2.")
    assert "added ffmpeg" in said


def test_conda_file_under_another_name(case):
    _, said = locked(case, flavor="cu121", python="3.11", has=["torch 2.4.1", "termcolor 2.3.0"])
    assert "spec: setup/conda_env.yaml\n" in said


def test_conda_lock_beside_its_source(case):
    _, said = locked(case, flavor="cpu", has=["pytorch 2.5.1", "cloudpickle 2.2.1"])
    assert "kept the versions of conda-lock.yml" in said


def test_freeze_with_unknown_site_tags(case):
    _, said = locked(case, has=["torch 2.4.1", "pillow 10.3.0", "psutil 5.9.8"])
    assert "that tag names one site's build" in said


def test_indirect_pin_without_a_wheel(case):
    lock, said = locked(case, has=["tokenizers 0.10.3", "huggingface-hub 0.1.2"])
    assert [package.from_source for package in lock.record.pip if package.name == "tokenizers"] == [False]
    assert "took cu117 instead of cu113" in said
    _, said = locked(case, "--flavor", "cu128", "--as-of", "today", python="3.9")
    assert "has no wheel of tokenizers 0.10.3" in said


def test_nearest_file_wins(case):
    _, said = locked(case, has=["torch 2.3.1", "xxhash 3.4.1"])
    assert "spec: model/requirements.txt (passed over: model/baselines/older_net/requirements.txt)" in said


def test_no_dependency_file(case):
    lock, said = locked(case, flavor="cu121")
    assert "no dependency file was found" in said
    assert {"scikit-image", "pyyaml"} <= set(lock.record.inferred)
    assert [each.name for each in (case.folder / "envs").iterdir() if each.is_dir()] == ["cu121"]


def test_no_flavor_hint(case):
    lock, said = locked(case, flavor="cu128")
    assert lock.record.torch["torch"] == lock.record.torch["torchaudio"]
    assert "what suits most GPUs in use" in said
    assert f"Python {lock.python_series}:" in said


def test_no_torch_at_all(case):
    _, said = locked(case, has=["statsmodels 0.14.2"])
    assert "added torch: no line of the spec asks for it" in said


def test_nvcc_in_the_conda_file(case):
    lock, _ = locked(case, flavor="cu121", has=["torch 2.3.1"])
    assert [conda_side(lock)[name][:5] for name in ("cuda-nvcc", "cuda-cudart-dev")] == ["12.1.", "12.1."]


def test_old_pin_with_loose_neighbours(case):
    locked(case, has=["werkzeug 2.3.6"])


def test_pipfile_with_lock(case):
    locked(case, python="3.11", has=["torch 2.4.1", "humanize 4.8.0"], lacks=["isort"])


def test_pixi_toml_with_lock(case):
    lock, said = locked(case, python="3.12", has=["torch 2.4.1", "cachetools 5.3.2"], lacks=["shellcheck"])
    assert conda_side(lock)["ripgrep"] == "14.1.0"
    assert "passed over" not in said


def test_poetry_lock_old_tables(case):
    _, said = locked(case, flavor="cu121", has=["torch 2.2.2", "attrs 23.1.0"], lacks=["pyflakes"])
    assert "is behind" not in said


def test_pylock_alone(case):
    lock, _ = locked(case, flavor="cu121", python="3.11", has=["torch 2.3.1", "wrapt 1.15.0", "networkx 3.1"])
    assert "https://" not in lock.texts["lock.json"] + lock.texts["requirements.txt"]


def test_python_from_an_upper_bound(case):
    lock, said = locked(case, python="3.10", has=["pandas 1.4.4"])
    assert lock.versions["numpy"].startswith("1.")
    assert "has no wheel of pandas 1.4.4" in said


def test_requirements_split_by_purpose(case):
    _, said = locked(case, has=["torch 2.2.2", "h5py 3.10.0"], lacks=["mkdocs", "ruff"])
    assert "spec: requirements/base.txt (passed over: requirements/docs.txt, requirements/lint.txt)" in said


def test_setup_cfg_behind_build_system(case):
    _, said = locked(case, python="3.10", has=["torch 2.1.2", "joblib 1.3.2"], lacks=["seaborn"])
    assert "spec: setup.cfg\n" in said


def test_setup_cfg_without_setup_py(case):
    locked(case, flavor="cu124", has=["torch 2.5.1", "pint 0.23"])
    case("lock", "--check", "--spec", "setup.cfg")


def test_setup_py_alone(case):
    locked(case, has=["torch 2.4.1", "toolz 0.12.0"], lacks=["nose2"])
    case.write("runtime.deps", "torch==2.4.1\ntoolz==0.12.1\n")
    assert "has changed" in case("lock", "--check", code=5).stderr


def test_several_candidate_files(case):
    said = case("lock", code=2).stderr
    assert "captioner/requirements.txt, tracker/requirements.txt" in said
    assert "torchkiln build --spec captioner/requirements.txt" in said
    assert not (case.folder / "envs").exists()


def test_torch_bound_in_an_extra(case):
    _, said = locked(case, "--as-of", "today", has=["torch 2.0.1", "transformers 4.51.3"])
    assert "added transformers<=4.51.3" in said


def test_torch_hint_in_dockerfile(case):
    _, said = locked(case, flavor="cu121", has=["torch 2.3.1"])
    assert "docker/Dockerfile:1" in said


def test_torch_hint_in_readme(case):
    _, said = locked(case, flavor="cu121", python="3.10", has=["torch 2.1.2", "torchaudio 2.1.2"])
    assert "torch==2.1.2 (README.md:7)" in said


def test_uv_lock_stale(case):
    before = (case.folder / "uv.lock").read_bytes()
    lock, said = locked(case, has=["torch 2.4.1", "filelock 3.13.1"])
    assert "uv.lock is behind pyproject.toml" in said
    assert "more-itertools 9.1.0 is not >=10.2 (pyproject.toml:5); natsort is missing" in said
    assert "natsort" in pip_side(lock)
    assert (case.folder / "uv.lock").read_bytes() == before


def test_uv_lock_with_groups(case):
    kept = ["torch 2.5.1", "requests 2.31.0", "idna 3.6"]
    locked(case, flavor="cu124", python="3.12", has=kept, lacks=["appnope"])
    locked(case, "--no-default-groups", has=kept, lacks=["pyflakes"])
    lock, _ = locked(case, "--group", "dev", has=kept)
    assert f'"pyflakes"\nversion = "{lock.versions["pyflakes"]}"' in (case.folder / "uv.lock").read_text()
