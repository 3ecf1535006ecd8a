"""What a program sees and inherits is the same by every way into an image."""

import json
import os
import shutil

import pytest

from tests.support.released import RELEASED
from tests.support.user import User
from torchkiln.runtime.docker import DockerLauncher
from torchkiln.runtime.run_spec import RunSpec
from torchkiln.system.errors import DeviceError
from torchkiln.system.reporter import Reporter

pytestmark = pytest.mark.slow

IN_A_JOB = {"SLURM_JOB_ID": "1", "SLURMD_NODENAME": "here"}
ENVIRONMENT = ("python", "-c", "import json, os; print(json.dumps(dict(os.environ)))")


@pytest.fixture(scope="module")
def me(torch_index, far_away):
    """Their project is on a disk that no runtime mounts by itself, at a path that --bind cannot spell."""
    user = User(far_away / "disk/a, b:c", TORCHKILN_TORCH_INDEX=f"{torch_index.url}/whl", TORCHKILN_COMPILER="false")
    user.copy(RELEASED / "project")
    for name in ("data/g", "tmp/t", "job/j", "site/s", "ca/bundle.pem"):
        user.write(far_away / name, f"{name}\n")
    (user.folder / "runs").mkdir()
    (user.folder / "runs/data").symlink_to(far_away / "data")
    (far_away / "work").symlink_to(user.folder)
    profile = f'binds = ["$SLURM_TMPDIR", "{far_away}/site:/site"]\nenv = {{ NCCL_SOCKET_IFNAME = "a $(b)", Mine = 1 }}'
    user.write("torchkiln.toml", f'site = "mine"\n[sites.mine]\nlocal_dir = "$SLURM_TMPDIR"\n{profile}\n')
    user("build", "--flavor", "cpu", "--no-check")
    return user


def ways_in(me, way, request):
    if way == "submit":
        return ("submit", "--image", "cpu", "--no-check", "--wait", "--"), {
            "SLURM_CONF": request.getfixturevalue("slurm")
        }
    return (way, "--image", "cpu", "--"), IN_A_JOB


WAYS = ["run", "shell", pytest.param("submit", marks=pytest.mark.thorough)]


@pytest.mark.parametrize("way", WAYS)
def test_the_paths_that_a_user_works_with_lead_somewhere(me, far_away, way, request):
    command, env = ways_in(me, way, request)
    env = env | {"TMPDIR": f"{far_away}/tmp", "SSL_CERT_FILE": f"{far_away}/ca/bundle.pem", "PWD": f"{far_away}/work"}
    if way != "submit":
        env["SLURM_TMPDIR"] = f"{far_away}/job"
    script = f'cat runs/data/g "$TMPDIR/t" /site/s "$SSL_CERT_FILE" && mktemp && ls {far_away}/work/torchkiln.toml'
    printed = me(*command, "sh", "-ec", script + ' && cat "$SLURM_TMPDIR/j"' * (way != "submit"), **env).stdout
    assert f"data/g\ntmp/t\nsite/s\nca/bundle.pem\n{far_away}/tmp/tmp." in printed


@pytest.mark.parametrize("way", ["run", "shell"])
def test_a_cache_that_was_moved_and_left_a_link_behind(me, far_away, tmp_path, way, request):
    (tmp_path / "cache").symlink_to(far_away / "data")
    command, env = ways_in(me, way, request)
    script = f'cat "$XDG_CACHE_HOME/g" {tmp_path}/cache/g'
    assert me(*command, "sh", "-c", script, XDG_CACHE_HOME=f"{tmp_path}/cache", **env).stdout == "data/g\n" * 2


@pytest.mark.parametrize("way", WAYS)
def test_the_users_variables_win_over_the_sites_and_ours_stay_out(me, way, request):
    command, env = ways_in(me, way, request)
    printed = me(*command, *ENVIRONMENT, **env, Mine="2", TRITON_CACHE_DIR="/mine", TORCHKILN_PROGRAM="./run").stdout
    inside = json.loads(next(line for line in printed.splitlines() if line.startswith("{")))
    assert [inside[name] for name in ("NCCL_SOCKET_IFNAME", "Mine", "TRITON_CACHE_DIR")] == ["a $(b)", "2", "/mine"]
    assert not [name for name in inside if name.startswith(("KILN_", "RAYON", "TOKIO", "TORCHKILN_PROGRAM"))]
    assert way == "run" or inside["TORCH_EXTENSIONS_DIR"].startswith("/tmp/torchkiln-")


def test_a_jobs_own_folder_is_filled_in_on_the_node(me, far_away):
    me.write(
        "job.sh",
        me(
            "submit",
            "--image",
            "cpu",
            "--no-check",
            "--script-only",
            "--",
            "sh",
            "-c",
            'cat "$SLURM_TMPDIR/j"; echo "$TRITON_CACHE_DIR"',
        ).stdout,
    )
    me.write(far_away / "bin/srun", '#!/bin/bash\nexec "${@: -3}"\n').chmod(0o755)
    env = IN_A_JOB | {"SLURM_TMPDIR": f"{far_away}/job", "PATH": f"{far_away}/bin:{os.environ['PATH']}"}
    assert me.shell("bash", "job.sh", **env).stdout.startswith(f"job/j\n{far_away}/job/torchkiln-")


def test_a_job_submitted_from_a_job_is_its_own(me, slurm):
    inner = [*me.program, "submit", "--image", "cpu", "--no-check", "--mem", "1G", "--wait", "--", "echo", "inner ran"]
    outer = ["srun", "--mem-per-cpu=300", "--cpu-bind=cores", "--cpus-per-task=2"]
    assert "inner ran" in me.shell(*outer, *inner, SLURM_CONF=slurm).stdout


def test_an_edited_source_file_wins_over_the_images_bytecode(me, far_away):
    edited = me.write(far_away / "colorsys.py", "print('edited')\n")
    assert (
        me.python("cpu", "import colorsys", APPTAINER_BIND=f"{edited}:/opt/env/lib/python3.10/colorsys.py") == "edited"
    )


@pytest.mark.parametrize(
    ("name", "folder"), [("NUMBA_CACHE_DIR", "numba"), ("TORCH_EXTENSIONS_DIR", "torch_extensions")]
)
def test_compiled_code_gets_a_cache_only_where_it_has_none(me, name, folder):
    def cache(**env):
        return json.loads(me("run", "--image", "cpu", "--", *ENVIRONMENT, **env).stdout).get(name)

    homeless = {"APPTAINER_NO_HOME": "1", "APPTAINER_NO_MOUNT": "home,cwd"}
    assert cache() is None
    assert cache(**homeless) == f"/tmp/torchkiln-cache-{os.getuid()}/{folder}"
    assert cache(**homeless, **{name: "/mine"}) == "/mine"


def test_an_image_that_is_older_than_its_spec_says_so(me):
    assert "out of date" not in me("run", "--image", "cpu", "--", "true").stderr
    spec = me.folder / me.read_lock("cpu").record.spec.path
    shutil.copy(spec, me.folder / "kept")
    spec.write_text(spec.read_text().replace("tqdm", "six"))
    try:
        said = me("run", "--image", "cpu", "--", "true").stderr
        assert f"out/cpu.sif is out of date: {spec.name} has changed; to build it again: torchkiln build --fl" in said
    finally:
        (me.folder / "kept").replace(spec)


@pytest.mark.parametrize(
    ("said", "fix"),
    [
        ("nvidia-container-cli: initialization error: nvml error: driver/library version mismatch", "reboot"),
        ("nvidia-container-cli: device error: 7: unknown device", "CUDA_VISIBLE_DEVICES names a GPU"),
    ],
)
def test_a_gpu_error_of_dockers_is_no_reason_to_run_on_the_cpu(said, fix):
    spec = RunSpec.model_construct(gpu="nvidia")
    with pytest.raises(DeviceError) as caught:
        DockerLauncher(Reporter(), spec, ["--"], {}, set())._go_without_gpu(said, RuntimeError())
    assert (caught.value.detail, fix in caught.value.hint) == (said, True)
