"""Locking what the README and the code need beside the spec. Only torch's wheels are made up."""

import pytest

from tests.support.user import conda_side, git_repository, pip_side

pytestmark = pytest.mark.slow


def test_the_readme_and_the_code_add_to_the_lock_but_never_stop_it_or_make_it_stale(user):
    user.write("requirements.txt", "torch==2.5.1\nrequests==2.31.0\n")
    user.write("paper_requirements.txt", "loguru\n")
    user.write(
        "README.md", "    conda install jq\n    pip install -r paper_requirements.txt\n    pip install idna==2.0\n"
    )
    user.write("train.py", "import torch, torchvision, packaging, urllib3, unheard_of\n")
    lock, said = user.lock("cpu")
    assert lock.record.inferred == ("jq", "loguru", "packaging", "torchvision")
    assert {"loguru", "packaging", "torchvision"} <= pip_side(lock).keys()
    assert "jq" in conda_side(lock)
    for line in (
        "added jq, loguru (README.md:1; paper_requirements.txt:1): the README's install steps ask for it",
        "added torchvision, packaging (train.py:1): the code imports it",
        "warning: left out idna==2.0 (README.md:3), with which there is no lock",
        "set infer = false in torchkiln.toml",
        "then run: torchkiln add unheard-of",
    ):
        assert line in said

    user.write("train.py", "import yaml\n")
    user.write("README.md", "pip install fire\n")
    again = user("lock")
    assert "up to date" in again.stdout
    assert "yaml (train.py:1)" in again.stderr
    assert "the setting infer has changed" in user("lock", "--check", code=5, TORCHKILN_INFER="false").stderr


def test_old_code_with_no_spec_gets_the_releases_of_its_time(user, monkeypatch):
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2024-08-01T12:00:00Z")
    git_repository(user.folder, {"train.py": "import torch, toolz\n"})
    lock, said = user.lock("cpu")
    assert pip_side(lock).items() >= {"torch": "2.3.1+cpu", "toolz": "0.12.1"}.items()
    assert "as of 2024-08-01, the last commit to the code" in said
    user("lock", "--check")
