"""What a GPU node needs from the start library. Programs that record their arguments stand in for what is not here."""

import shutil

import pytest

from tests.support.slurm import JOB, with_pretend_slurm
from torchkiln.runtime.launch import LibraryLauncher
from torchkiln.runtime.run_spec import ImageRef, RunSpec, RuntimeChoice

pytestmark = pytest.mark.slow

LOADS = "import ctypes, sys; [ctypes.CDLL(name) for name in sys.argv[1:]]; print('loaded')"
HOST = {"CC": "/host/gcc", "CXX": "/host/g++", "LD_LIBRARY_PATH": "/host/lib"}


@pytest.fixture
def user(tiny, tmp_path):
    return with_pretend_slurm(tiny(tmp_path / "project"))


def stub_library(user, path):
    """Copy a small library of the image's to `path`. A loader that finds it there does not mind what it holds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    user("run", "--", "cp", "/usr/lib64/libutil.so.1", "stub")
    return shutil.move(user.folder / "stub", path)


def run_job(user, *words, **env):
    return user.shell("bash", user.json("submit", *words)["script"], SLURM_JOB_ID=str(JOB), **env).stdout


def test_a_library_path_of_the_users_does_not_hide_the_driver(user, tmp_path):
    bind = f"{stub_library(user, tmp_path / 'libcuda.so.1')}:/.singularity.d/libs/libcuda.so.1"
    done = user("run", "--env=LD_LIBRARY_PATH=/mine", "--", "python", "-c", LOADS, "libcuda.so.1", APPTAINER_BIND=bind)
    assert done.stdout == "loaded\n"


def test_the_sites_plugin_is_delivered_to_a_job_on_several_nodes(user, far_away):
    for name in ("plugin/lib/librccl-net.so", "system/libcxi.so.1"):
        stub_library(user, far_away / name)
    libraries = f'["$PLUGIN_ROOT/lib", "{far_away}/system/libcxi.so*", "$UNSET/lib"]'
    user.write("torchkiln.toml", f'site = "mine"\nsites.mine.network.libraries = {libraries}\n')
    command = ("--no-check", "--", "python", "-c", LOADS, "librccl-net.so", "libcxi.so.1")
    assert "loaded" in run_job(user, "--nodes=2", *command, PLUGIN_ROOT=f"{far_away}/plugin")


def test_the_ranks_meet_where_task_0_is(user):
    """This Slurm starts task 0 on the second node of the list, as a topology plugin may."""
    answers = 'case $2 in hostnames) printf "n1\\nn2\\n" ;; node) echo "NodeAddr=address-of-$3 " ;; esac'
    user.write("../slurm/scontrol", f"#!/bin/sh\n{answers}\n")
    user.write("../slurm/srun", '#!/bin/bash\nSLURM_PROCID=0 SLURMD_NODENAME=n2 exec "${@: -3}"\n')
    asked = ("--no-check", "--nodes=2", "--gpus=2", "--task-per-gpu", "--", "printenv", "MASTER_ADDR")
    assert run_job(user, *asked).startswith("address-of-n2\n")


def test_pyxis_gets_one_step_with_the_doctor_and_none_of_the_hosts_compilers(user):
    user("build", "--flavor=cpu", "--format=sqsh", "--no-check")
    user.write("torchkiln.toml", 'site = "mine"\n[sites.mine]\nruntime = "enroot"\nenv.CXX = "the-sites"\n')
    user.write("../slurm/torchkiln-doctor", "#!/bin/sh\necho checked\n").chmod(0o755)
    # The hook of a site's pyxis sets a library path inside the container.
    srun = '#!/bin/bash\necho "step $*" | head -1 | grep -c container-image\nLD_LIBRARY_PATH=/hook exec "${@: -3}"\n'
    user.write("../slurm/srun", srun)
    user.write("train.py", "old")
    job = user.json("submit", "--image=cpu:sqsh", "--", "sh", "-c", 'echo "[$CC] $CXX $LD_LIBRARY_PATH"')
    user.write("train.py", "edited")
    printed = user.shell("bash", job["script"], SLURM_JOB_ID=str(JOB), **HOST).stdout
    assert printed.splitlines()[:3] == ["1", "checked", "[] the-sites /hook:/.singularity.d/libs"]


@pytest.fixture
def podman_hpc(user):
    """A podman-hpc whose image has been migrated, so that `images` lists it and `image exists` does not."""
    body = (
        'echo "$*" >>asked\ncase $1 in images) echo 1234 ;; image) exit 1 ;; run) echo "[$CC$LD_LIBRARY_PATH]" ;; esac'
    )
    (program := user.write("podman-hpc", f"#!/bin/sh\n{body}\n")).chmod(0o755)
    runtime = RuntimeChoice(name="podman", program=str(program))
    return LibraryLauncher(
        RunSpec(way="run", image=ImageRef(path="a.oci.tar", tag="a:1"), runtime=runtime), {}
    ).prefix()


def test_podman_hpc_loads_no_migrated_image_and_gets_none_of_the_hosts_compilers(user, podman_hpc):
    assert user.shell(*podman_hpc, "true", **HOST).stdout == "[]\n"
    assert [line.split()[0] for line in (user.folder / "asked").read_text().splitlines()] == ["images", "run"]


@pytest.mark.thorough
def test_podman_gets_the_devices_of_the_fast_network(user, podman_hpc):
    # The devices exist only in a mount namespace of this test's own.
    script = (
        'mount -t tmpfs none /dev && mkdir /dev/infiniband && touch /dev/cxi0 && ln -s /proc/self/fd /dev/fd && "$@"'
    )
    user.shell("unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *podman_hpc, "true")
    assert "--device=/dev/infiniband --device=/dev/cxi0" in (user.folder / "asked").read_text()


def test_the_self_test_is_submitted_to_a_node(user):
    script = user("doctor", "--selftest", "--submit", "--script-only", "--report=report.json").stdout
    assert (
        script.splitlines()[-1]
        == f"kiln_job torchkiln-doctor --device=cpu --selftest --report={user.folder}/report.json"
    )
    assert "kiln_doctor=" not in script
