"""The real cu121 starter on a machine with no GPU, and with stand-ins for a driver."""

import shutil

import pytest

from tests.support.user import User

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

OLD_DRIVER = "int cuInit(int flags) { return 0; } int cuDriverGetVersion(int *level) { *level = 11040; return 0; }"


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    owner = User(tmp_path_factory.mktemp("cuda"))
    owner.built = owner("build", "--flavor", "cu121", "--compress", "zstd")
    yield owner
    shutil.rmtree(owner.folder)


def first_finding(user, *options, code, **env):
    return user.json("doctor", "--image", "cu121", *options, code=code, **env)["findings"][0]


def test_it_builds_on_a_login_node(cuda):
    for part in ("2.4.1+cu121 (CUDA 12.1)", "passed on the CPU only", "login node [no-driver]", "on a GPU node: "):
        assert part in cuda.built.stdout


def test_a_gpu_job_with_no_driver_fails(cuda):
    found = first_finding(cuda, code=6, SLURM_JOB_ID="7", SLURM_GPUS_ON_NODE="1")
    assert (found["id"], found["level"]) == ("no-driver", "error")
    assert "started without --nv" in found["message"]


def test_a_site_that_it_cannot_run_on(cuda):
    said = cuda("submit", "--image", "cu121", "--site", "setonix", "--script-only", "--", "true", code=2).stderr
    assert "those of Pawsey Setonix are AMD's\n  Pawsey Setonix runs SingularityCE, which cannot open zstd" in said
    assert first_finding(cuda, "--site", "lumi", code=6)["id"] == "site-mismatch"


def test_an_old_driver(cuda):
    cuda.write("driver.c", OLD_DRIVER)
    cuda("run", "--image", "cu121", "--", "gcc", "-shared", "-o", "libcuda.so.1", "driver.c")
    found = first_finding(cuda, code=6, APPTAINER_BIND=f"{cuda.folder}/libcuda.so.1:/.singularity.d/libs/libcuda.so.1")
    assert (found["id"], found["fix"]) == ("driver-too-old", "torchkiln build --flavor cu118")
    assert "for CUDA 11.4" in found["message"]


def test_the_self_test_passes_on_the_cpu(cuda):
    checks = {check["id"]: check["status"] for check in cuda.json("doctor", "--selftest", "--device=cpu")["checks"]}
    assert {name for name, status in checks.items() if status != "passed"} == {
        *("attention-efficient", "attention-cudnn", "cuda-extension", "triton")
    }
