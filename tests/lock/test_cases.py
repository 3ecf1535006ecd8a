"""The spec files in tests/cases/spec, each locked for real. Only torch's wheels are made up."""

import pytest

from tests.support.server import Server
from tests.support.user import REPOSITORY, conda_side, git_repository, pip_side
from tests.support.wheels import conda_package, wheel

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

CASES = REPOSITORY / "tests/cases/spec"


@pytest.fixture
def case(user, request):
    """A user who stands in the case that the test is named after."""
    user.copy(CASES / request.node.originalname.removeprefix("test_"))
    return user


def point_at(user, address):
    path = user.folder / "requirements.txt"
    path.write_text(path.read_text().replace("https://example.org", address))


def setup_py(name):
    return f"from setuptools import setup\nsetup(name={name!r}, version='1.2', py_modules=[{name!r}])\n"


@pytest.mark.parametrize("folder", sorted(CASES.iterdir()), ids=lambda folder: folder.name)
def test_every_case_has_a_test(folder):
    assert f"test_{folder.name}" in globals()


@pytest.mark.usefixtures("toolchain")
def test_channel_prefix_and_build_glob(case):
    with Server(missing=404) as mirror:
        mirror.publish_channel("conda-forge", conda_package("python", "3.11.9"), conda_package("pip", "25.0"))
        mirror.publish_channel("bioconda", conda_package("samtools", "1.17"), conda_package("samtools", "1.21"))
        lock, said = case.lock("cu121", CONDA_CHANNEL_ALIAS=mirror.url)
    assert lock.record.torch == {"torch": "2.3.1+cu121"}
    [samtools] = [package for package in lock.conda if package.name == "samtools"]
    assert samtools.url == "${CONDA_CHANNEL_ALIAS}/bioconda/linux-64/samtools-1.21-0.tar.bz2"
    assert "127.0.0.1" not in "".join(lock.texts.values())
    assert "dropped channel pytorch, pytorch-mutex (environment.yml:2,6)" in said


def test_conda_env_export(case):
    lock, said = case.lock("cu121")
    assert conda_side(lock).items() >= {"python": "3.11.9", "numpy": "1.26.4"}.items()
    assert pip_side(lock).items() >= {"einops": "0.8.0", "torch": "2.3.1+cu121"}.items()
    assert not {"cuda-cudart", "libcublas", "torchtriton", "numpy-base", "mkl"} & lock.versions.keys()
    assert "follows the export's versions, but not its binaries" in said


def test_conda_list_export(case):
    lock, said = case.lock("cpu")
    assert conda_side(lock).items() >= {"python": "3.10.14", "numpy": "1.26.4"}.items()
    assert pip_side(lock).items() >= {"einops": "0.8.0", "torch": "2.3.1+cpu"}.items()
    assert "nvidia-nccl-cu12" not in lock.versions
    assert "it is a conda package list" in said


def test_conda_package_needs_torch(case):
    lock, said = case.lock("cu121")
    assert "xarray" in conda_side(lock)
    assert not {"pytorch", "libtorch"} & conda_side(lock).keys()
    assert pip_side(lock)["lightning"].startswith("2.4.")
    assert "moved lightning, torchmetrics (environment.yml:6,7)" in said


def test_cpuonly(case):
    lock, said = case.lock("cu121")
    assert lock.record.torch == {"torch": "2.5.1+cu121"}
    assert "scikit-learn" in conda_side(lock)
    assert "the file asks for a CPU build (environment.yml:6); --flavor cu121 overrides it" in said
    lock, _ = case.lock("auto")
    assert lock.record.torch == {"torch": "2.5.1+cpu"}


def test_cudatoolkit_pin(case):
    lock, _ = case.lock("cu118")
    assert lock.record.python.startswith("3.10.")
    assert lock.record.torch == {"torch": "2.6.0+cu118", "torchaudio": "2.6.0+cu118"}
    assert not {"cudatoolkit", "cudnn"} & lock.versions.keys()


def test_extension_find_links(case, server):
    filename, content = wheel("torch-scatter", "2.1.2+pt23cu121", tag="cp311-cp311-linux_x86_64")
    server.files[f"/wheels/{filename}"] = content
    server.files["/wheels/torch-2.3.0+cu121.html"] = f'<a href="{filename}">{filename}</a>'.encode()
    point_at(case, server.url)
    lock, _ = case.lock("cu121")
    [scatter] = [package for package in lock.record.pip if package.name == "torch-scatter"]
    assert (scatter.version, scatter.links) == ("2.1.2+pt23cu121", f"{server.url}/wheels/torch-2.3.0+cu121.html")
    refusal = case("lock", "--flavor", "cu118", code=2).stderr
    assert "compiled for cu121, not cu118 (requirements.txt:1)" in refusal
    assert "compiled for cu121, not cu118 (requirements.txt:3)" in refusal


def test_freeze_file_urls(case):
    lock, said = case.lock("cpu")
    assert pip_side(lock)["numpy"] == "1.26.4"
    assert "mkl-service" not in lock.versions
    assert "dropped the path of filelock, the path of numpy==1.26.4" in said


def test_freeze_nvidia_pins(case):
    lock, said = case.lock("cu118")
    assert [name for name in lock.versions if name.startswith("nvidia")] == ["nvidia-ml-py"]
    assert "dropped nvidia-cublas-cu12, nvidia-cudnn-cu12, nvidia-nccl-cu12, triton" in said


def test_git_requirements(case, tmp_path):
    lab = tmp_path / "lab"
    point_at(case, tmp_path.as_uri())
    commits = {
        "meshkit": git_repository(lab / "meshkit.git", {"setup.py": setup_py("meshkit"), "meshkit.py": ""}),
        "voxio": git_repository(lab / "mono.git", {"py/voxio/setup.py": setup_py("voxio")}, tag="v1.2"),
    }
    assert "(requirements.txt:4)" in case("lock", "--flavor", "cpu", code=3).stderr
    assert not (case.folder / "envs").exists()

    commits["runlog"] = git_repository(lab / "runlog.git", {"setup.py": setup_py("runlog"), "runlog.py": ""})
    lock, said = case.lock("cpu")
    urls = {package.name: package.url for package in lock.record.pip if package.url}
    assert urls == {
        "meshkit": f"git+{lab.as_uri()}/meshkit.git@{commits['meshkit']}",
        "runlog": f"git+{lab.as_uri()}/runlog.git@{commits['runlog']}",
        "voxio": f"git+{lab.as_uri()}/mono.git@{commits['voxio']}#subdirectory=py/voxio",
    }
    assert "rewrote -e voxio" in said

    # The branch moves on; only --upgrade follows it.
    newer = git_repository(lab / "meshkit.git", {"meshkit.py": "NEW = 1"})
    case.write("requirements.txt", (case.folder / "requirements.txt").read_text() + "six\n")
    assert commits["meshkit"] in case.lock("cpu")[0].texts["requirements.txt"]
    assert newer in case.lock("cpu", "--upgrade")[0].texts["requirements.txt"]


def test_opencv_needs_libgl(case):
    _, said = case.lock("cpu")
    assert "opencv-python-headless" in said
    case("build", "--flavor", "cpu", "--no-check")
    assert "cv2" in case.json("inspect", "cpu")["imports"]
    assert case.python("cpu", "import cv2; print(cv2.__version__)") == "4.10.0"


def test_pip_editable_self(case):
    lock, said = case.lock("cpu")
    assert "einops" in pip_side(lock)
    assert "reefnet" not in lock.versions
    assert "PYTHONPATH" not in said


def test_pip_nested_include(case):
    lock, said = case.lock("cu121")
    assert pip_side(lock)["numpy"].startswith("1.")
    assert "tensorboard" in pip_side(lock)
    assert "torch==2.4.1+cu118 as torch==2.4.1 (deps/core.txt:1)" in said
    for name in ("deps/train.txt", "deps/core.txt", "deps/limits.txt"):
        before = (case.folder / name).read_text()
        case.write(name, before + "six<2\n")
        case("lock", "--flavor", "cu121", "--check", code=5)
        case.write(name, before)
    (case.folder / "deps/core.txt").unlink()
    assert "deps/core.txt does not exist (deps/train.txt:1)" in case("lock", "--flavor", "cu121", code=2).stderr


def test_pyproject_uv_sources(case):
    lock, _ = case.lock("cu121")
    assert lock.record.torch == {"torch": "2.5.1+cu121"}
    assert "matplotlib" not in lock.versions
    assert "matplotlib" in case.lock("cu121", "--extra", "plots")[0].versions
    case("lock", "--flavor", "cu121", "--check")  # the extra is remembered


@pytest.mark.parametrize("flavor", ["cu118", "cu121"])
def test_python37_old_torch(case, flavor):
    refusal = case("lock", "--flavor", flavor, code=2).stderr
    assert f"{flavor} has no torch==1.9.0 (environment.yml:5); its builds start at 2." in refusal
    assert "no torch for python==3.7.* (environment.yml:4); its Pythons start at 3.8" in refusal
    assert "the file asks for CUDA 11.1 (environment.yml:7)" in refusal
    assert "build --flavor cu111" in refusal


def test_pytorch_cuda_channels(case):
    lock, said = case.lock("cu118")
    assert lock.record.torch == {"torch": "2.4.1+cu118", "torchvision": "0.19.1+cu118"}
    assert "pandas" in conda_side(lock)
    assert "numpy" not in pip_side(lock)
    assert "the file asks for CUDA 12.1 (environment.yml:7)" in said


def test_source_only_extension(case):
    refusal = case("lock", "--flavor", "cpu", code=2).stderr
    assert "flash-attn needs a GPU build of torch (requirements.txt:2)" in refusal
    lock, said = case.lock("cu121")
    assert {package.name for package in lock.record.pip if package.from_source} == {"flash-attn", "deepspeed"}
    assert "einops" in pip_side(lock)
    assert "No module named" not in said
    compilers = {each.name: each.version for each in lock.record.builds["flash-attn"].compilers}
    assert (compilers["cuda-nvcc-impl"][:5], compilers["gxx"][:3]) == ("12.1.", "12.")
    assert not {"cuda-nvcc-impl", "gxx"} & lock.versions.keys()
    assert "conda-forge has no nvcc for CUDA 11.8" in case.lock("cu118")[1]
    refusal = case("build", "--flavor", "cu118", code=2, PATH="/nowhere", CUDA_HOME="").stderr
    assert "flash-attn comes only as source and needs a CUDA 11.8 compiler" in refusal
    assert "Downloading" not in refusal


def test_third_party_index(case, server, dead_address):
    server.publish("/simple", *wheel("labloader", "1.4.0"))
    server.publish("/simple", *wheel("torch", "2.4.1"))
    point_at(case, server.url)
    lock, _ = case.lock("cu121")
    served = {package.name: package.index for package in lock.record.pip}
    assert served.items() >= {"labloader": f"{server.url}/simple", "torch": "pytorch", "filelock": "pypi"}.items()
    case.write("requirements.txt", f"--extra-index-url {dead_address}/simple\nlabloader\n")
    assert f"{dead_address}/simple (requirements.txt:1)" in case("lock", "--flavor", "cu121", code=3).stderr


def test_torch_index_options(case):
    lock, said = case.lock("cu121")
    assert lock.record.torch == {"torch": "2.3.1+cu121", "torchvision": "0.18.1+cu121"}
    assert {p.name for p in lock.record.pip if p.index == "pytorch"} == {"torch", "torchvision", "triton"}
    assert "(requirements.txt:1,2,3): the flavor decides" in said


def test_torch_local_version(case):
    lock, _ = case.lock("cu121")
    assert list(lock.record.torch.values()) == ["2.1.2+cu121", "0.16.2+cu121", "2.1.2+cu121"]
    assert pip_side(lock)["numpy"] == "1.26.4"
    assert "its builds start at 2.4.0 and end at 2.6.0" in case("lock", "--flavor", "cu124", code=2).stderr


def test_torch_too_new_for_flavor(case):
    refusal = case("lock", "--flavor", "cu121", code=2).stderr
    assert "cu121 has no torch>=2.6 (requirements.txt:1); its builds start at 2.1.0 and end at 2.5.1" in refusal
    assert "cu118, cu124, cu126" in refusal
    assert case.lock("cu118")[0].record.torch == {"torch": "2.6.0+cu118"}


def test_torch_wheel_url(case):
    lock, _ = case.lock("rocm", "--spec", case.write("other.txt", "torch==2.4.1\n"))
    assert lock.record.torch == {"torch": "2.4.1+rocm6.1"}
    lock, _ = case.lock("cpu")
    assert lock.record.torch == {"torch": "2.3.1+cpu"}
    assert "cu118" not in lock.texts["requirements.txt"]
