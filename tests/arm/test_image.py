"""A real Arm image, built on this x86 host and run under an emulator."""

import json
import shutil
import tarfile

import pytest

from tests.support.containers import debian_layer, require
from tests.support.user import User
from torchkiln.image.formats import sif

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

TRAINING = """
import os, platform, plain, torch
x = torch.ones(3, 3, requires_grad=True)
(x @ x).sum().backward()
print(platform.machine(), x.grad.sum().item(), plain.NAME, os.path.exists(torch.__cached__))
"""


@pytest.fixture(scope="module")
def user(tmp_path_factory, request):
    user, cache = User(tmp_path_factory.mktemp("arm")), request.config.cache.mkdir("debian")
    debian_layer(cache, "arm64")
    with tarfile.open(cache / "debian-arm64.tar") as archive:
        archive.extractall(user.folder / ".debian", filter="fully_trusted")
    user.write("libs/plain/setup.py", "from setuptools import setup\nsetup(name='plain', py_modules=['plain'])\n")
    user.write("libs/plain/plain.py", "NAME = 'from-source'\n")
    user.write("requirements.txt", "torch==2.4.1\n./libs/plain\n")
    user.write(".python-version", "3.10\n")
    user.write("torchkiln.toml", 'flavor = "cpu"\nsource = "pypi"\nbase = "./.debian"\n')
    [user.built] = user.json("build", "--platform=linux-aarch64")["builds"]
    yield user
    shutil.rmtree(user.folder)


def test_it_runs_forward_and_backward_under_an_emulator(user, toolchain):
    require("qemu-aarch64-static")
    image, root = user.folder / "out/cpu-aarch64.sif", user.folder / ".root"
    root.mkdir()
    user.shell(toolchain / "squashfuse_ll", "-o", f"offset={sif.file_system_start(image)}", image, root)
    try:
        emulated = ["qemu-aarch64-static", "-L", root]
        trained = user.shell(*emulated, root / "opt/env/bin/python", "-I", "-c", TRAINING).stdout
        libraries = user.shell(*emulated, root / "sbin/ldconfig", "-p", "-C", root / "etc/ld.so.cache").stdout
    finally:
        user.shell("umount", root)
    assert trained.split() == ["aarch64", "54.0", "from-source", "True"]
    assert "libc.so.6 (libc6,AArch64)" in libraries
    assert "arm64" in user.shell(toolchain / "apptainer", "sif", "header", image).stdout
    assert sif.file_system_start(image) % 65536 == 0


def test_it_is_reported_as_unchecked_and_refused_on_other_cpus(user):
    assert (user.built["path"], user.built["check"]) == ("out/cpu-aarch64.sif", "unchecked")
    assert f"apptainer exec {user.built['kept']} torchkiln-doctor" in user.built["obstacle"]["fix"]
    assert "is for linux-aarch64 CPUs, and this host is linux-x86_64" in user("run", "--", "true", code=3).stderr
    refused = user("submit", "--site=frontera", "--script-only", "--", "true", code=2).stderr
    assert "those of TACC Frontera are linux-x86_64" in refused
    assert "builds/cpu-aarch64-" in user("submit", "--site=vista", "--image=cpu", "--script-only", "--", "true").stdout
    user("wrap", "--output=.kiln")
    assert "the image is for aarch64 CPUs" in user.shell(".kiln/bin/python", code=3).stderr


def test_an_oci_archive_names_the_architecture(user):
    require("skopeo")
    user("build", "--platform=linux-aarch64", "--format=oci")
    inspected = user.shell("skopeo", "inspect", "oci-archive:out/cpu-aarch64.oci.tar").stdout
    assert json.loads(inspected)["Architecture"] == "arm64"


def test_a_package_with_a_compiled_build_tool_is_left_to_an_arm_machine(user):
    user.write("libs/native/pyproject.toml", '[build-system]\nrequires = ["setuptools", "markupsafe"]\n')
    user.write("libs/native/setup.py", "from setuptools import setup\nsetup(name='native', py_modules=[])\n")
    user.write("other.txt", "torch==2.4.1\n./libs/native\n")
    refused = user("build", "--platform=linux-aarch64", "--spec=other.txt", "--name=other", code=2).stderr
    assert "native must be built from source on a linux-aarch64 machine" in refused
