"""Locks and working folders that hold with no help from `flock`."""

import os
import subprocess
import sys
import time

from torchkiln.system import claims
from torchkiln.system.claims import abandoned_scratch, scratch
from torchkiln.system.tasks import in_parallel


def killed_run(folder):
    code = (
        "import os, pathlib, sys, torchkiln.system.claims as c\nwith c.scratch(pathlib.Path(sys.argv[1])): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, folder], check=True)


def test_scratch_clears_what_dead_runs_left_and_spares_living_ones(tmp_path):
    killed_run(tmp_path)
    (tmp_path / f"{0:012}/left-by-a-crash").mkdir(parents=True)
    (tmp_path / f"{0:012}.claim").touch()
    with scratch(tmp_path) as first, scratch(tmp_path) as second:
        assert {path for path in tmp_path.iterdir() if path.is_dir()} == {first, second}
    assert not list(tmp_path.iterdir())


def test_another_nodes_folder_is_spared_until_it_has_long_been_silent(tmp_path, monkeypatch):
    killed_run(tmp_path)
    monkeypatch.setattr(claims, "_machine", lambda: "another")
    assert not list(abandoned_scratch(tmp_path))
    [claim] = tmp_path.glob("*.claim")
    os.utime(claim, (0, time.time() - 2 * 24 * 3600))
    assert claim in abandoned_scratch(tmp_path)


def test_one_run_at_a_time_works_on_a_path(project, tmp_path):
    inside, most = [], []

    def work():
        with project.cache.lock_path(tmp_path):
            inside.append(1)
            time.sleep(0.01)
            most.append(len(inside))
            inside.pop()

    in_parallel([work] * 6)
    assert most == [1] * 6


def test_builds_share_the_cache_and_keep_clean_away(project):
    with project.cache.shared_lock(), project.cache.shared_lock(), project.cache.try_lock_all() as rival:
        assert rival.startswith(f"process {os.getpid()} on ")
    with project.cache.try_lock_all() as rival:
        assert not rival


def test_a_lock_says_that_it_waits_for_clean(user, project):
    user.write("requirements.txt", "torch\n")
    with (
        project.cache.try_lock_all(),
        user.started("lock", "--flavor=cpu", TORCHKILN_CACHE=str(project.cache.root)) as lock,
    ):
        assert any("waiting for another torchkiln that is cleaning the cache" in line for line in lock.stderr)
        lock.terminate()
