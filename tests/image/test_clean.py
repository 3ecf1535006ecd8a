import shutil

import pytest

from tests.support.slurm import wait_until
from torchkiln.system.claims import try_lock


@pytest.mark.slow
def test_old_builds_go_unless_a_job_names_them(user, slurm):
    user.env["SLURM_CONF"] = slurm
    kept = []
    for release in ("2.3.1", "2.4.1", "2.5.1"):
        user.write("requirements.txt", f"torch=={release}\n")
        kept.append(user.json("build", "--flavor", "cpu", "--no-check")["builds"][0]["kept"])
    job = user("submit", "--image", kept[0], "--sbatch=--hold", "--", "true").stdout.strip()
    user.env["TORCHKILN_CACHE"] = "own-cache"  # other tests are building with the shared one
    mine = user.write("out/builds/mine-0123456789ab.sif", "not torchkiln's")
    before = {path: path.read_bytes() for path in user.folder.glob("logs/*.*") if path.is_file()}
    items = user.json("clean", "--builds", "--dry-run")["items"]
    assert {item["what"]: item["spared"] for item in items if item["what"] in kept} == dict(
        zip(kept, (f"job {job} names it", None, "the current build"), strict=True)
    )
    user("clean", "--builds")
    assert [(user.folder / path).exists() for path in (*kept, mine)] == [True, False, True, True]
    user("jobs", "--cancel", job)
    wait_until(lambda: user("clean", "--builds") and not (user.folder / kept[0]).exists())
    assert user.snapshot("logs").items() >= before.items()


def test_only_our_own_files_leave_the_cache(user):
    user.env["TORCHKILN_CACHE"] = "scratch"
    ours = [user.write(f"scratch/{path}", "12345") for path in (f"downloads/{'0' * 64}/a", f"layers/{'0' * 64}.layer")]
    ours += [user.write(f"scratch/work/{'0' * 12}{rest}", "") for rest in ("/left", ".claim")]
    others = [user.write(f"scratch/{path}", "mine") for path in ("downloads/a.zip", "work/a.claim", "huggingface/a")]
    with try_lock(user.folder / "scratch/guards/cache", shared=True):
        assert "stays: a build is running" in user("clean").stdout
    assert all(path.exists() for path in ours)
    assert user.json("clean")["freed"] == 10
    shutil.rmtree(user.folder / "scratch/guards")
    assert set(user.snapshot()) == set(others)
