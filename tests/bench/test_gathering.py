"""Reading a node: made-up /sys and /dev trees, a stand-in nvidia-smi, and made-up packages."""

import os
import sys

import pytest
from packaging.version import Version
from torchkiln_bench import facts, gpus, hardware, masks, probe, surroundings

from torchkiln.catalog.flavors import FLAVORS, Variant

NVIDIA_SMI = """#!/bin/sh
case $1 in
-L) printf 'GPU 0: NVIDIA H200 (UUID: GPU-aa)\\n  MIG 2g.35gb     Device  2: (UUID: MIG-bb)\\n' ;;
*compute_cap) {with_capability} ;;
*) echo 'GPU-aa, Tesla V100-SXM2-32GB, 470.82.01' ;;
esac
"""


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (
            "echo 'GPU-aa, NVIDIA H200, 595.80, 9.0'",
            {"gpus": [{"name": "NVIDIA H200", "architecture": "sm_90"}], "uuids": ["GPU-aa", "MIG-bb"]},
        ),
        ("echo 'GPU-aa, NVIDIA L40S, [N/A], [N/A]'", {"gpus": [{"name": "NVIDIA L40S", "architecture": None}]}),
        ("""echo 'Field "compute_cap" is not a valid field to query.'; exit 2""", {"driver": "470.82.01"}),
        ("echo No devices were found; exit 6", {"gpus": [], "smi_error": "No devices were found"}),
        ("exec sleep 60", {"gpus": [], "smi_error": "nvidia-smi hung for 2 seconds"}),
    ],
)
def test_nvidia_smi(user, monkeypatch, answer, expected):
    user.write("nvidia-smi", NVIDIA_SMI.format(with_capability=answer)).chmod(0o755)
    monkeypatch.setenv("PATH", f"{user.folder}:{os.defpath}")
    monkeypatch.setattr(gpus, "_SMI_SECONDS", 2)
    assert expected.items() <= gpus.nvidia(user.folder).items()


def test_the_kernels_view(user, monkeypatch):
    monkeypatch.setenv("PATH", "")
    banner = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.144.03  Release Build"
    user.write("proc/driver/nvidia/version", banner)
    for name in ("nvidia0", "nvidia1", "nvidiactl", "kfd"):
        user.write(f"dev/{name}", "")
    for node, target in enumerate((0, 90010, 90402, 110000)):
        user.write(
            f"sys/class/kfd/kfd/topology/nodes/{node}/properties", f"simd_count 0\ngfx_target_version {target}\n"
        )
    assert {"driver": "550.144.03", "device_files": 2, "uvm": False}.items() <= gpus.nvidia(user.folder).items()
    assert gpus.amd(user.folder) == {"gpus": ["gfx90a", "gfx942", "gfx1100"], "driver": None, "kfd": "open"}


def test_the_job():
    assert facts.job({}, 8) is None
    step = {"SLURM_JOB_ID": "7", "SLURM_JOB_GPUS": "0,1,2,3", "SLURM_STEP_GPUS": "2", "SLURM_CPUS_ON_NODE": "2"}
    expected = {"id": "7", "gpus": 1, "gpu_ids": ["2"], "tasks": 1, "whole_node": False, "elsewhere": False}
    assert facts.job(step, 64) == facts.job(step, 4) == expected
    salloc = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1"}
    assert [facts.job(each, 4)["elsewhere"] for each in (salloc, salloc | step)] == [True, False]


@pytest.mark.parametrize(
    ("mask", "left"),
    [("0,1", 2), ("1,2", 1), ("", 0), ("0,-1,1", 1), ("0,0", 0), ("GPU-a", 1), ("MIG-GPU-aa/1/0", 1), ("GPU-z", 0)],
)
def test_a_mask_over_two_gpus(mask, left):
    assert masks.apply(mask, 2, ["GPU-aa", "GPU-cc"]) == left


def test_the_disk_under_a_path():
    mounts = "overlay / overlay ro 0 0\nserver:/h /my\\040home nfs4 rw 0 0\n"
    assert [surroundings.file_system(path, mounts) for path in ("/my home/.triton", "/tmp")] == ["nfs4", "overlay"]


@pytest.mark.parametrize(
    ("compiled", "gpu", "runs"),
    [("sm_86", "sm_89", True), ("sm_86", "sm_80", False), ("sm_90", "sm_100", False), ("compute_90", "sm_120", True)],
)
def test_which_code_runs(compiled, gpu, runs):
    assert hardware.runs_on([compiled], gpu) == runs


@pytest.mark.parametrize("name", hardware.SUGGESTIONS)
def test_suggestions_agree_with_the_flavors(name):
    variant = Variant(name)
    assert hardware.SUGGESTIONS[name].split() == variant.architectures(FLAVORS[name].series[-1].last)
    if variant.cuda:
        assert hardware.OLDEST_DRIVER[Version(variant.cuda).major] == variant.oldest_driver


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import os; os.abort()", "it crashed with signal 6"),
        ("import time; time.sleep(60)", "it hung for 2 seconds"),
        ("raise OSError('libcudnn.so.9: cannot open')", "OSError: libcudnn.so.9: cannot open"),
    ],
)
def test_a_torch_that_crashes_or_hangs_is_a_finding(user, code, cause):
    user.write("site/torch.py", code)
    user.write("site/pytest.py", "")
    asked = ("doctor", "--python", sys.executable, "--timeout", "2")
    first, second = user.json(*asked, code=6, PYTHONPATH=str(user.folder / "site"))["findings"]
    assert (first["id"], first["message"]) == ("torch-import-failed", f"torch cannot be imported: {cause}")
    assert (second["id"], second["fix"]) == ("host-packages", "unset PYTHONPATH")


@pytest.mark.parametrize(
    ("variable", "file", "runtime"),
    [
        ("APPTAINER_CONTAINER", "etc/rc", "apptainer"),
        ("SINGULARITY_CONTAINER", ".dockerenv", "singularity"),
        ("container", "run/.containerenv", "podman"),
        ("HOSTNAME", ".dockerenv", "docker"),
        ("SLURM_JOB_ID", "etc/rc", "enroot"),
    ],
)
def test_each_runtime_is_known_by_its_own_signs(user, variable, file, runtime):
    for name in (file, ".singularity.d/runscript"):
        user.write(name, "")
    assert facts.container({variable: "1"}, user.folder) == runtime


def test_a_package_is_not_blamed_for_its_neighbour(user, monkeypatch):
    user.write("first.py", "import os\nos.environ['DRAW_WITH'] = 'egl'")
    user.write("second.py", "import os\nassert 'DRAW_WITH' not in os.environ")
    monkeypatch.setenv("PYTHONPATH", str(user.folder))
    tried = probe._try_imports(["first", "second", "first:gone"], 60)
    assert [name for name, failure in tried.items() if failure] == ["first:gone"]
