"""Locks for Arm, made on this x86 host."""

import json
from dataclasses import replace

import pytest
from packaging.version import Version

from tests.support.released import released_user
from tests.support.user import User, pip_side
from tests.support.wheels import torch_family, wheel
from torchkiln.catalog.flavors import Variant, find_flavor
from torchkiln.catalog.platforms import find_platform
from torchkiln.lock.torch.sources import list_candidates
from torchkiln.lock.validation import wheel_fits
from torchkiln.project.settings import load_settings

ARM = find_platform("arm64")
FOR_ARM = ("--platform", "linux-aarch64")


@pytest.fixture
def user(tmp_path, server):
    """The index has tagged Arm builds for cu126, and as the real one does, untagged wheels with no CUDA beside them."""
    for variant in ("cpu", "cu126"):
        for machine in ("x86_64", "aarch64"):
            for made in torch_family(variant, "2.6.0", 310, machine=machine):
                server.publish(f"/whl/{variant}", *made)
    server.publish("/whl/cu126", *wheel("torch", "2.9.1", tag="cp310-cp310-manylinux2014_aarch64"))
    user = User(tmp_path / "project", TORCHKILN_TORCH_INDEX=f"{server.url}/whl")
    user.write(".python-version", "3.10\n")
    return user


@pytest.mark.parametrize(
    ("source", "version", "variant", "on_arm", "on_x86"),
    [
        ("pypi", "2.10.0", "cpu", True, False),
        ("pypi", "2.10.0", "cu128", False, True),
        ("pypi", "2.11.0", "cpu", False, False),
        ("pypi", "2.11.0", "cu130", True, True),
        ("pytorch", "2.5.1", "cpu", True, False),
        ("pytorch", "2.5.1", "cu124", False, False),
    ],
)
def test_which_flavor_an_untagged_torch_is(source, version, variant, on_arm, on_x86):
    fits = [wheel_fits("torch", Version(version), replace(Variant(variant), platform=ARM), source)]
    assert [*fits, wheel_fits("torch", Version(version), Variant(variant), source)] == [on_arm, on_x86]


@pytest.mark.parametrize(
    ("spec", "options", "said"),
    [
        ("torch", ["--flavor=cu121", *FOR_ARM], ["no cu121 build for linux-aarch64", "--flavor cu126 --platform"]),
        ("torch", ["--flavor=rocm", "--site=vista"], ["no rocm build for linux-aarch64"]),
        ("torch==2.3.1", FOR_ARM, ["torch==2.3.1 (requirements.txt:1) has no GPU build", "--flavor cpu"]),
        ("torch==2.8.0", ["--flavor=cu128", *FOR_ARM], ["cu128 for linux-aarch64 has no torch==2.8.0", "cu129"]),
        ("torch", ["--platform=riscv"], ["unknown platform 'riscv'"]),
    ],
)
def test_what_arm_lacks_is_refused(user, spec, options, said):
    user.write("requirements.txt", f"{spec}\n")
    stderr = user("lock", "--source=pytorch", *options, code=2).stderr
    assert [text for text in said if text not in stderr] == []
    assert not (user.folder / "envs").exists()


def test_the_platform_is_the_flags_then_the_settings_then_the_sites(user):
    user.write("requirements.txt", "torch\n")

    def name(*options, **env):
        return user.json("lock", "--dry-run", "--flavor=cpu", *options, **env)["locks"][0]["name"]

    assert [name(), name("--site=alps"), name("--site=alps", "--platform=x86_64")] == ["cpu", "cpu-aarch64", "cpu"]
    assert name("--name=mine", "--site=lumi", TORCHKILN_PLATFORM="linux-aarch64") == "mine-aarch64"
    assert user.json("flavors", "--site=isambard-ai")["best"] == "cu126"


@pytest.mark.slow
@pytest.mark.thorough
def test_both_platforms_live_in_one_project(user):
    markers = "six; platform_machine == 'aarch64'\nidna; platform_machine == 'x86_64'\n"
    user.write("requirements.txt", f"torch\nmarkupsafe\n{markers}")
    usual, _ = user.lock("cu126")
    arm, _ = user.lock("cu126", *FOR_ARM)
    assert (arm.label, arm.record.torch) == ("cu126-aarch64", {"torch": "2.6.0+cu126"})
    assert [sorted({"six", "idna"} & pip_side(lock).keys()) for lock in (usual, arm)] == [["idna"], ["six"]]
    assert all(package.filename.endswith(("any.whl", "aarch64.whl")) for package in arm.record.pip)
    assert {package.url.split("/")[-2] for package in arm.conda} == {"linux-aarch64", "noarch"}
    records = [json.loads(lock.texts["lock.json"]) for lock in (usual, arm)]
    assert [(each["format"], each.get("platform")) for each in records] == [(1, None), (2, "linux-aarch64")]

    user("add", "humanize", TORCHKILN_SITE="alps")
    assert all("humanize" in user.read_lock(name).versions for name in ("cu126", "cu126-aarch64"))
    user("lock", "--name=cu126-aarch64", "--check")

    older = released_user(user.folder, user.folder.with_name("released"), **user.env)
    assert "format 2" in older("lock", "--flavor=cu126", "--name=cu126-aarch64", code=2).stderr


@pytest.mark.slow
@pytest.mark.thorough
def test_a_real_cuda_lock_from_pypi(user):
    user.write("requirements.txt", "torch==2.11.0\n")
    lock, _ = user.lock("cu130", "--source=pypi", *FOR_ARM)
    files = {package.name: package.filename for package in lock.record.pip}
    assert all("aarch64" in files[name] for name in ("torch", "triton", "nvidia-cudnn-cu13", "nvidia-nccl-cu13"))


def test_an_untagged_torchvision_is_taken_only_from_the_variants_folder(project, server):
    tag = "cp310-cp310-manylinux_2_28_aarch64"
    server.publish("/whl/cu130", *wheel("torch", "2.9.1+cu130", tag=tag))
    server.publish("/whl/cu130", *wheel("torchvision", "0.24.1", tag=tag))
    at_the_root = (f'<a href="/whl/torchvision-{version}-{tag}.whl">x</a>' for version in ("0.24.0", "0.24.1"))
    server.files["/whl/cu130/torchvision/"] += "".join(at_the_root).encode()
    settings = load_settings(project.root, {"TORCHKILN_TORCH_INDEX": f"{server.url}/whl"})
    project = replace(project, settings=settings, platform=ARM)
    _, vision = list_candidates(project, "pytorch", find_flavor("cu130", ARM), None, None)
    assert vision.link.url == f"{server.url}/whl/cu130/torchvision-0.24.1-{tag}.whl"
