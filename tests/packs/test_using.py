"""--data and --stage, in a small real image."""

import shutil

import pytest

from tests.image.test_squashfs import fill
from tests.support.containers import require
from tests.support.slurm import JOB, run_job, with_a_pretend_node
from torchkiln.system.files import sha256_file

pytestmark = pytest.mark.slow

LOCAL_DISK = 'site = "here"\n[sites.here]\nlocal_dir = "{}"\n'


@pytest.fixture
def owner(tiny, tmp_path):
    """A user whose folder data/birds has become birds.sqfs."""
    user = with_a_pretend_node(tiny(tmp_path / "it's $a project"))
    fill(user.folder / "data/birds", {f"wren/{n}": b"%d\n" % n for n in range(500)})
    user("pack", "data/birds")
    shutil.rmtree(user.folder / "data")
    return user


def test_a_pack_stands_where_its_folder_was(owner):
    shutil.copy(owner.folder / "birds.sqfs", owner.folder / 'a,b:"c')
    owner.write("torchkiln.toml", 'data = ["birds.sqfs:data/birds"]\n')
    script = "cat data/birds/wren/* /far/away/wren/7 | wc -l; ! touch data/birds/new 2>/dev/null"
    for way in "run", "shell":
        done = owner(
            way,
            "--data",
            'a,b:"c:/far/away',
            "--",
            "sh",
            "-c",
            script,
            PATH="/usr/bin:/bin",
            SLURM_JOB_ID=str(JOB),
            SLURMD_NODENAME="n1",
        )
        assert (done.stdout, "WARNING" in done.stderr) == ("501\n", False)
    owner("wrap", "--output", "kiln")
    assert owner.shell("kiln/bin/python", "-c", "print(open('data/birds/wren/499').read(), end='')").stdout == "499\n"
    (owner.folder / "birds.sqfs").unlink()
    assert "birds.sqfs does not exist (torchkiln.toml:1)" in owner("run", "--", "true", code=2).stderr
    assert "birds.sqfs cannot be read" in owner.shell("kiln/bin/python", code=2).stderr


def test_what_cannot_work_is_refused_before_the_queue(owner):
    (owner.folder / "short.sqfs").write_bytes((owner.folder / "birds.sqfs").read_bytes()[:5000])
    for text, said in {
        "birds.sqfs": "is not FILE:FOLDER",
        "out:/data": "give a folder to --bind",
        "requirements.txt:/data": "is not a squashfs file",
        "short.sqfs:/data": "is cut short",
        "birds.sqfs:.": "would hide what is there",
        "birds.sqfs:/opt/env": "would hide what is there",
        "$SLURM_TMPDIR/birds.sqfs:/data": "--stage",
    }.items():
        assert said in owner("submit", "--data", text, "--", "true", code=2).stderr
    assert "nothing to copy" in owner("submit", "--stage", "--", "true", code=1).stderr
    owner("build", "--flavor=cpu", "--format=sqsh", "--no-check")
    job = ("submit", "--image=cpu:sqsh", "--data=birds.sqfs:/data", "--", "true")
    assert "pyxis cannot mount" in owner(*job, code=2, TORCHKILN_RUNTIME="pyxis").stderr
    assert "sbatch" not in (owner.folder / "../slurm/asked").read_text()


@pytest.mark.thorough
def test_staging_checks_the_space_first(owner, tmp_path):
    require("mount")
    (disk := tmp_path / "disk").mkdir()
    owner.write("torchkiln.toml", LOCAL_DISK.format(disk))
    owner.shell("mount", "-t", "tmpfs", "-o", "size=16k", "small", disk)
    try:
        log = run_job(owner, "--data=birds.sqfs:/data", "--stage", "--", "echo", "started", code=4)
        assert ("started" in log, list(disk.iterdir())) == (False, [])
    finally:
        owner.shell("umount", "--lazy", disk)
    assert f"the data takes 1 MB, and {disk} on n1 has 0 MB free" in log


def test_a_recorded_run_has_the_pack_as_an_input_and_its_replay_mounts_it(owner):
    options = ("--data=birds.sqfs:data/birds", "--reads=data/birds", "--writes=copy")
    owner("run", *options, "--", "cp", "data/birds/wren/7", "copy")
    shutil.rmtree(owner.folder / "data")
    assert sha256_file(owner.folder / "birds.sqfs") in owner("runs", "copy", "--json").stdout
    assert owner.json("replay", "copy")["runs"][0]["same"]
    owner("pack", fill(owner.folder / "birds", {"wren/7": b"7\n"}))
    assert "the input birds.sqfs has changed" in owner("replay", "copy", code=2).stderr
