"""Signals, full disks, bad networks, damaged caches and other builds, each for real."""

import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.slurm import wait_until
from tests.support.wheels import wheel
from torchkiln.system.files import sha256_file

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

BUILD = ("build", "--flavor", "cpu", "--no-check")
TOKEN = "s3cr3t-t0ken"


@pytest.fixture
def me(user, server):
    """Their spec has a wheel that no cache has seen, from an index that wants a token."""
    server.login = f"me:{TOKEN}"
    files = {f"fresh/m{n}.py": f"DATA = {random.randbytes(200_000).hex()!r}\n" for n in range(60)}
    user.wheel, content = wheel("fresh", "1.0", files=files)
    server.publish("/simple", user.wheel, content)
    index = server.url.replace("//", f"//me:{TOKEN}@")
    user.write("requirements.txt", f"--extra-index-url {index}/simple\ntorch==2.5.1\nfresh\n")
    return user


def cache():
    return Path(os.environ["TORCHKILN_CACHE"])


def download_of(user):
    [package] = [package for package in user.read_lock("cpu").record.pip if package.name == "fresh"]
    return cache() / "downloads" / package.sha256 / package.filename


def processes_of(user):
    def is_theirs(process):
        try:
            return process.environ().get("STARTED_BY") == str(user.folder)
        except psutil.Error:
            return False

    return list(filter(is_theirs, psutil.process_iter()))


def test_a_signal_at_any_stage_loses_nothing(me):
    spec = (me.folder / "requirements.txt").read_text()
    me.write("requirements.txt", "torch==2.5.1\n")
    me(*BUILD)
    me.write("results/old.json", "{}")
    image, results = sha256_file(me.folder / "out/cpu.sif"), me.snapshot("results")
    me.write("requirements.txt", spec)
    for stage in ("locking cpu", "Installing ...", "Packing ..."):
        for number in (signal.SIGINT, signal.SIGKILL):
            with me.started(*BUILD, STARTED_BY=str(me.folder)) as build:
                assert any(line.startswith(stage) for line in build.stderr)
                os.killpg(build.pid, number)
                assert build.wait() == (130 if number == signal.SIGINT else -number)
                assert "Traceback" not in build.stderr.read()
            if number == signal.SIGINT:
                assert not processes_of(me)
            wait_until(lambda: not processes_of(me))
            assert me.read_lock("cpu").versions["torch"]
            assert (sha256_file(me.folder / "out/cpu.sif"), me.snapshot("results")) == (image, results)
    me(*BUILD)
    assert {path.suffix for path in (me.folder / "out/builds").iterdir()} == {".sif"}
    assert me.python("cpu", "import fresh.m0; print(len(fresh.m0.DATA))") == "400000"


def test_a_bad_network_and_a_damaged_cache_never_reach_the_image(me, server, toolchain):
    said = me("lock", "--flavor", "cpu").stderr
    shutil.rmtree(download_of(me).parent, ignore_errors=True)
    assert me.wheel in me(*BUILD, "--offline", code=3).stderr
    layers = set(cache().glob("layers/*.layer"))
    server.faults[f"/simple/{me.wheel}"] = [503, 200, 429, "cut", "altered"]
    said += me(*BUILD).stderr
    good = sha256_file(me.folder / "out/cpu.sif")

    [layer] = [each for each in set(cache().glob("layers/*.layer")) - layers if b'/fresh/m0.py"' in each.read_bytes()]
    for damaged in (layer, download_of(me)):
        with damaged.open("r+b") as file:
            file.seek(1000)
            file.write(b"rot")
    shutil.rmtree(me.folder / "out")
    server.faults[f"/simple/{me.wheel}"] = [404]
    said += me(*BUILD, code=3).stderr
    said += me(*BUILD).stderr
    assert sha256_file(me.folder / "out/cpu.sif") == good

    shutil.rmtree(me.folder / "out")
    me.program = ["unshare", "--net", "--map-root-user", *me.program]
    me(*BUILD, "--offline")
    assert sha256_file(me.folder / "out/cpu.sif") == good

    inside = me("run", "--image", "cpu", "--", "grep", "-rl", TOKEN, "/opt/env", "/etc", "/.singularity.d", code=1)
    header = (me.folder / "out/cpu.sif").read_bytes()[: 1 << 20].decode(errors="replace")
    assert TOKEN not in said + inside.stdout + header + "".join(me.read_lock("cpu").texts.values())


def test_a_committed_lock_installs_from_a_mirror(user, server):
    made = wheel("torch", "2.3.1+cu118", tag="cp311-cp311-linux_x86_64", files={"new.txt": random.randbytes(8).hex()})
    for place in ("first", "mirror"):
        server.publish(f"/{place}/cu118", *made)
    user.write("requirements.txt", "torch==2.3.1\n")
    user("lock", "--flavor", "cu118", TORCHKILN_TORCH_INDEX=f"{server.url}/first")
    before = user.snapshot("envs")
    [torch] = [package for package in user.read_lock("cu118").record.pip if package.name == "torch"]
    shutil.rmtree(cache() / "downloads" / torch.sha256, ignore_errors=True)
    asked = ("build", "--flavor", "cu118", "--format", "env", "--locked", "--no-check")
    user(*asked, TORCHKILN_TORCH_INDEX=f"{server.url}/mirror")
    assert f"/mirror/cu118/{torch.filename}" in server.requests
    assert user.snapshot("envs") == before


def test_builds_at_once_share_a_cache(me):
    flavors = ("cpu", "cpu", "cu121")
    builds = [me.started("build", "--flavor", flavor, "--no-check") for flavor in flavors]
    said = [build.communicate()[1] for build in builds]
    assert [build.returncode for build in builds] == [0, 0, 0], said
    assert len(list((me.folder / "out/builds").iterdir())) == 2
    assert me.python("cu121", "import fresh.m1, torch; print(torch.version.cuda)") == "12.1"


def on_a_small_disk(user, size, script):
    """Mounts a tmpfs on `disk`, in a namespace of its own, and gives the script the program as "$@"."""
    (user.folder / "disk").mkdir(exist_ok=True)
    script = f"mount -t tmpfs -o size={size} tmpfs disk && {script}"
    argv = ["unshare", "--mount", "--map-root-user", "bash", "-c", script, "bash", *user.program, *BUILD]
    env = os.environ | user.env | {"TORCHKILN_OUT_DIR": "disk/out"}
    return subprocess.run(argv, cwd=user.folder, env=env, capture_output=True, text=True)


def test_a_disk_that_is_too_small_or_fills_up(me):
    refused = on_a_small_disk(me, "20m", '"$@"')
    assert refused.returncode == 4
    assert "this build needs about" in refused.stderr
    assert "TORCHKILN_OUT_DIR" in refused.stderr
    assert "Installing" not in refused.stderr

    fill = 'while read -r line; do echo "$line"; [[ $line != Installing\\ * ]] || cat /dev/zero > disk/full; done'
    midway = on_a_small_disk(me, "600m", f'set -o pipefail; "$@" 2>&1 | {fill}; echo "exit $?"; ls -A disk/out/builds')
    assert "No space left on device\nhint: free some space" in midway.stdout
    assert midway.stdout.endswith("exit 4\n")

    # With room, this is a build whose images are on another file system than its cache.
    assert on_a_small_disk(me, "600m", '"$@" && test -f disk/out/cpu.sif').returncode == 0
