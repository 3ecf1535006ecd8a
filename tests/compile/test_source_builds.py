"""Real compilers on small sources. The torch is made up, which keeps these short."""

import os
import shutil
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.user import User

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

BUILD = ("build", "--no-check", "--flavor")
MODULE = """#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ops", __FILE__, -1, NULL};
PyMODINIT_FUNC PyInit_ops(void) { return PyModule_Create(&definition); }
"""
SETUP = """from setuptools import Extension, setup
setup(name="ops", version="1", ext_modules=[Extension("ops", ["ops.c"], extra_objects=globals().get("objects"))])
"""
# It has a list of GPUs of its own, and finds nvcc as torch does.
KERNELS = """import os, subprocess
nvcc = os.environ["CUDA_HOME"] + "/bin/nvcc"
subprocess.run([nvcc, "-c", "kernel.cu", "-Xcompiler=-fPIC", "-gencode=arch=compute_70,code=sm_70"], check=True)
objects = ["kernel.o"]
"""


def with_ops(user, first="", module=MODULE):
    user.write("requirements.txt", "torch==2.5.1\n./ops\n")
    user.write("ops/setup.py", first + SETUP)
    user.write("ops/ops.c", module)
    return user


def test_a_failure_shows_the_first_error_and_nothing_is_downloaded(user, server):
    fetches = f"""import urllib.request
try:
    urllib.request.urlopen("{server.url}/prebuilt.whl")
except urllib.error.HTTPError as error:
    print("no prebuilt wheel:", error)
"""
    with_ops(user, "import torch\n" + fetches, "#include <absent.h>\n")
    said = user(*BUILD, "cpu", code=4).stderr
    assert "ops.c:1:10: fatal error: absent.h: No such file" in said
    assert "hint: a header or a library is missing" in said
    assert (
        "no prebuilt wheel: HTTP Error 404: a source build may not"
        in (user.folder / "logs/build-cpu-ops.log").read_text()
    )
    assert not (user.folder / "out/cpu.sif").exists()


def test_kernels_are_the_same_from_any_folder_and_are_compiled_once(user, tmp_path):
    def built(owner, *options, **env):
        done = owner(*BUILD, "cu121", *options, **env)
        return done.stderr, owner.json("inspect", "cu121")

    wheels = Path(os.environ["TORCHKILN_CACHE"], "wheels")
    before = set(wheels.glob("*/ops-*.whl"))  # the tests of other files add their own wheels meanwhile
    with_ops(user, f"import torch\n# {uuid4()}\n{KERNELS}")  # the comment makes it a source that no cache has
    user.write("ops/kernel.cu", "__global__ void kernel() {}\nvoid start() { kernel<<<1, 1>>>(); }\n")
    said, first = built(user, "--gpu-arch", "a100,9.0+PTX", CC="/no/gcc", CUDA_HOME="/no", CFLAGS="-nonsense")
    assert "ops is built already" not in said
    assert first["gpu_code"] == {"ops": ["sm_80", "sm_90", "compute_90"]}
    assert "reuse" in user(*BUILD, "cu121", "--dry-run").stdout
    assert "reuse" not in user(*BUILD, "cu121", "--dry-run", "--gpu-arch", "8.0").stdout

    other = User(tmp_path / "another project", **user.env)
    shutil.copytree(user.folder, other.folder, ignore=shutil.ignore_patterns("out"), dirs_exist_ok=True)
    [ours] = set(wheels.glob("*/ops-*.whl")) - before
    shutil.rmtree(ours.parent)
    said, second = built(other)
    assert "ops is built already" not in said
    assert (other.folder / "out/cu121.sif").read_bytes() == (user.folder / "out/cu121.sif").read_bytes()
    shutil.rmtree(other.folder)

    user.write("requirements.txt", "torch==2.5.1\n./ops\nsix\n")
    said, third = built(user)
    assert "ops is built already" in said
    assert first["id"] == second["id"] != third["id"]


def test_a_package_with_no_kernels_is_refused_and_a_secret_is_not_recorded(user):
    with_ops(
        user,
        f"# cuda, {uuid4()}\nimport os\nprint('got', os.getenv('LAB_TOKEN', ''), len(os.getenv('LAB_TOKEN', '')))\n",
    )
    user.write("ops/kernel.cu", "")
    user.write("torchkiln.toml", "[build_env]\nLAB_TOKEN = 'hush'\n")
    assert "ops has CUDA sources, but was built with no GPU kernels" in user(*BUILD, "cu121", code=2).stderr
    assert "got *** 4" in (user.folder / "logs/build-cu121-ops.log").read_text()
    user(*BUILD, "cu121", TORCHKILN_WITHOUT_KERNELS="ops")
    assert user.json("inspect", "cu121")["build_variables"]["LAB_TOKEN"] == "***"
