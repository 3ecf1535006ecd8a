"""What the bare command decides, and what it says when nothing solves. Only torch's wheels are made up."""

import os

import pytest

from tests.support.user import git_repository, pip_side
from torchkiln.system.assets import STARTER


def with_gpu(user, answer):
    """Return a PATH on which nvidia-smi gives this answer."""
    user.write("bin/nvidia-smi", f"#!/bin/sh\necho '{answer}'\n").chmod(0o755)
    return f"{user.folder / 'bin'}{os.pathsep}{os.environ['PATH']}"


def commit_on(date, user, files, monkeypatch):
    monkeypatch.setenv("GIT_COMMITTER_DATE", f"{date}T12:00:00Z")
    git_repository(user.folder, files)


@pytest.mark.parametrize(
    ("gpu", "flavor"),
    [
        ("NVIDIA A100-SXM4-40GB, 470.82.01, 8.0", "cu118"),
        ("NVIDIA B200, 580.65.06, 10.0", "cu128"),
        ("Tesla P100-PCIE-16GB, 550.54.15, 6.0", "cu126"),
    ],
)
def test_this_hosts_gpu_and_driver_decide(user, gpu, flavor):
    user.write("requirements.txt", "torch\n")
    done = user("lock", "--dry-run", PATH=with_gpu(user, gpu))
    assert f"flavor: {flavor}, going by this host's {gpu.partition(',')[0]}" in done.stderr


def test_the_cutoff_date_moves_on_to_fit_the_gpu(user, monkeypatch):
    commit_on("2021-06-01", user, {"requirements.txt": "torch\n"}, monkeypatch)
    assert "flavor: cu111" in user("lock", "--dry-run").stderr
    assert "flavor: cu118" in user("lock", "--dry-run", PATH=with_gpu(user, "NVIDIA H100, 550.54.15, 9.0")).stderr


def test_the_cutoff_date_is_that_of_the_spec_and_not_of_the_last_commit(user, monkeypatch):
    commit_on("2024-08-01", user, {"requirements.txt": "torch\n"}, monkeypatch)
    commit_on("2026-01-01", user, {"README.md": "A new title.\n"}, monkeypatch)
    assert "as of 2024-08-01, the last commit to requirements.txt" in user("lock", "--dry-run").stderr
    assert "as of" not in user("lock", "--dry-run", "--as-of", "today").stderr
    assert "as of 2024-08-01" in user("lock", "--dry-run", "--flavor", "cu121").stderr


@pytest.mark.parametrize(
    ("later", "year"),
    [
        ("einops\ntqdm==4.66.3\nrich==10.0\nfire==0.4\n", 2021),
        ("# Ours\r\nfire==0.4\r\nrich==10.0  # tables\r\ntqdm==4.62.0\r\n", 2021),
        ("einops\ntqdm==4.62.0\nrich==10.0\nfire==0.4\ntimm\n", 2024),
        ("einops\ntqdm==4.66.3\nrich==13.0\nfire==0.7\n", 2024),
    ],
    ids=["one bump", "a tidying", "a new package", "all pins"],
)
def test_the_cutoff_date_is_when_the_dependencies_were_written(user, monkeypatch, later, year):
    commit_on("2021-09-01", user, {"requirements.txt": "einops\ntqdm==4.62.0\nrich==10.0\nfire==0.4\n"}, monkeypatch)
    commit_on("2024-09-01", user, {"requirements.txt": later}, monkeypatch)
    assert f"as of {year}-09-01" in user("lock", "--dry-run", "--flavor", "cpu").stderr


@pytest.mark.slow
def test_only_what_must_be_later_than_the_cutoff_date_is(user, monkeypatch):
    commit_on("2024-08-01", user, {"requirements.txt": "torch\nhumanize>=4.11\ntoolz\n"}, monkeypatch)
    lock, said = user.lock(None)
    assert pip_side(lock).items() >= {"humanize": "4.11.0", "toolz": "0.12.1"}.items()
    assert "these had to be newer than the cutoff date, 2024-08-01: humanize" in said
    assert "up to date" in user("lock").stdout


@pytest.mark.slow
@pytest.mark.thorough
def test_a_package_that_is_older_than_the_python_moves_to_its_first_wheel(user, monkeypatch):
    files = {"requirements.txt": "torch==2.4.1\nlazy-object-proxy\n", ".python-version": "3.11\n"}
    commit_on("2022-03-01", user, files, monkeypatch)
    lock, _ = user.lock(None)
    assert not [package.name for package in lock.record.pip if package.from_source]


@pytest.mark.slow
def test_a_conflict_names_the_lines_and_a_change_that_solves(user):
    user.write("requirements.txt", "torch==2.4.1\nrequests==2.31.0\nidna==2.0\n")
    said = user("lock", code=2).stderr
    assert "requests==2.31.0 (requirements.txt:2), idna==2.0 (requirements.txt:3)" in said
    assert "hint: change idna==2.0 (requirements.txt:3) to idna==3." in said


@pytest.mark.slow
@pytest.mark.thorough
def test_every_name_that_does_not_exist_gets_its_remedy(user):
    user.write("requirements.txt", "torch==2.4.1\nPIL\nnumpy\npickle\n")
    said = user("lock", code=2).stderr
    assert "no index has pil (requirements.txt:2), pickle (requirements.txt:4)" in said
    assert "write pillow for pil; remove pickle, which is part of Python" in said


def test_pins_that_cannot_use_this_hosts_gpu_are_refused(user):
    user.write("requirements.txt", "torch==2.1.0\n")
    said = user("lock", "--dry-run", code=2, PATH=with_gpu(user, "NVIDIA GeForce RTX 5090, 580.65, 12.0")).stderr
    assert "no torch within the pins can use this host's NVIDIA GeForce RTX 5090" in said


def test_a_companion_of_another_torch_gets_the_one_that_matches(user):
    user.write("requirements.txt", "torch==2.4.1\ntorchvision==0.15.2\n")
    assert "(requirements.txt:2) to torchvision==0.19.1" in user("lock", "--dry-run", code=2).stderr


def test_moving_the_spec_does_not_change_its_cutoff_date(user, monkeypatch):
    commit_on("2022-03-01", user, {"old.txt": "torch\n"}, monkeypatch)
    (user.folder / "old.txt").unlink()
    commit_on("2026-10-01", user, {"requirements.txt": "torch\n"}, monkeypatch)
    assert "as of 2022-03-01" in user("lock", "--dry-run").stderr


@pytest.mark.parametrize(("pin", "lacks"), [("", True), ("==2.10.0", False)])
def test_the_default_flavor_says_when_it_cannot_use_a_v100(user, pin, lacks):
    user.write("requirements.txt", f"torch{pin}\n")
    said = user("lock", "--dry-run").stderr
    assert ("flavor: cu128" in said, "cannot use a V100" in said) == (True, lacks)


def test_torch_2_15_keeps_cu130(user):
    user.write("requirements.txt", "torch==2.15.0+cu130\n")
    assert "flavor: cu130" in user("lock", "--dry-run").stderr


def test_the_only_lock_decides_the_flavor_even_if_it_is_cpu(user):
    for name in ("environment.yml", "cpu/conda-lock.yml", "cpu/requirements.txt", "cpu/lock.json"):
        user.write(f"envs/{name}", (STARTER / name).read_text())
    assert "flavor: cpu, going by the only lock" in user("lock", "--check").stderr
