"""The extension in tests/cases/extension, compiled against real builds of torch on a machine with no GPU."""

import re
import shutil

import pytest

from tests.support.conda_tools import conda_create
from tests.support.user import REPOSITORY, User
from torchkiln.system.assets import STARTER

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

TWICE = "import torch, doubler; print(torch.ops.doubler.twice(torch.ones(2)).tolist())"
AT_RUN_TIME = """import torch
from torch.utils.cpp_extension import load
sources = ["ops/doubler.cpp", "ops/kernel.cu"][: 1 + bool(torch.version.cuda)]
load("doubler", sources, extra_cflags=["-DWITH_CUDA"] * bool(torch.version.cuda))
print(torch.ops.doubler.twice(torch.ones(2)).tolist())
"""


def starter_with_extension(folder, flavor):
    """The starter's lock is refreshed, so most layers are those that other tests have made."""
    user = User(folder, TORCH_EXTENSIONS_DIR=folder / "extensions")
    shutil.copytree(REPOSITORY / "tests/cases/extension", folder / "ops")
    shutil.copytree(STARTER / flavor, folder / "envs" / flavor)
    user.write("envs/environment.yml", (STARTER / "environment.yml").read_text() + "      - ../ops\n")
    return user


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    user = starter_with_extension(tmp_path_factory.mktemp("extension"), "cu121")
    user.write("torchkiln.toml", 'nvcc = true\ncompress = "zstd"\n')
    user("build", "--flavor", "cu121", "--gpu-arch", "sm_80,sm_90", "--no-check")
    yield user
    shutil.rmtree(user.folder)


@pytest.fixture(scope="module")
def library(cuda):
    copy = "import importlib.util as u, shutil; shutil.copy(u.find_spec('doubler').origin, 'built.bin')"
    cuda.python("cu121", copy)
    return cuda.folder / "built.bin"


def test_its_cpu_path_runs_in_the_image(cuda):
    assert cuda.python("cu121", TWICE) == "[2.0, 2.0]"


def test_cuobjdump_finds_the_kernels_that_inspect_lists(cuda, library, toolchain, tmp_path):
    tools = conda_create(toolchain, tmp_path / "tools", "cuda-cuobjdump=12")
    dumped = cuda.shell(tools / "cuobjdump", "--list-elf", "--list-ptx", library).stdout
    assert sorted(set(re.findall(r"sm_\d+\.\w+", dumped))) == ["sm_80.cubin", "sm_90.cubin"]
    listed = cuda("inspect", "cu121", "--gpu-code").stdout
    assert re.search(r"(?m)^doubler +built here +sm_80 sm_90$", listed)
    assert re.search(r"(?m)^torchvision +prebuilt +sm_50 .*sm_90", listed)


def test_it_holds_no_path_of_this_machine(cuda, library, request):
    for folder in (cuda.folder, request.config.cache.mkdir("torchkiln"), REPOSITORY):
        assert bytes(folder) not in library.read_bytes()


def test_a_job_on_a_gpu_that_it_has_no_code_for_is_refused(cuda):
    submit = ("submit", "--image", "cu121", "--site", "generic", "--script-only", "--gpu-type")
    said = cuda(*submit, "v100", "--", "true", code=2).stderr
    assert "doubler has no code for the v100 (sm_70)" in said
    assert "--gpu-arch sm_80,sm_90,sm_70" in said
    cuda(*submit, "a40", "--", "true")


def test_nvcc_in_the_image_compiles_at_run_time(cuda):
    assert cuda.python("cu121", AT_RUN_TIME, TORCH_CUDA_ARCH_LIST="8.0") == "[2.0, 2.0]"


def test_against_conda_forges_torch(tmp_path):
    user = starter_with_extension(tmp_path / "project", "cpu")
    user("build", "--flavor", "cpu", "--no-check")
    assert user.read_lock("cpu").record.source == "conda-forge"
    assert user.python("cpu", TWICE) == "[2.0, 2.0]"
    shutil.rmtree(user.folder)
