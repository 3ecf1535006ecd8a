"""The parts of bench/ that need a GPU, with a stand-in for it."""

import ast
from types import SimpleNamespace

import pytest
from torchkiln_bench import devices, findings, timing
from torchkiln_bench.errors import BenchError, DeviceError

from torchkiln.assets import BENCH


def torch_with(*, cuda=None, hip=None, gpus=0, mps=False):
    def init():
        raise RuntimeError("Found no NVIDIA driver on your system. Please check")

    gpu = SimpleNamespace(
        is_available=lambda: gpus > 0, device_count=lambda: gpus, get_device_name="GPU {}".format, init=init
    )
    backends = SimpleNamespace(mps=SimpleNamespace(is_available=lambda: mps))
    return SimpleNamespace(
        __version__="2.5.1", version=SimpleNamespace(cuda=cuda, hip=hip), cuda=gpu, backends=backends
    )


@pytest.mark.parametrize(
    ("torch", "asked", "ids", "chosen"),
    [
        (torch_with(cuda="12.1", gpus=2, mps=True), "auto", [], ["cuda:0"]),
        (torch_with(hip="6.2", gpus=1), "cuda", [], ["cuda:0"]),
        (torch_with(hip="6.2", gpus=2), "ROCm:1", [], ["cuda:1"]),
        (torch_with(cuda="12.1", gpus=2), "auto", [1, 0], ["cuda:1", "cuda:0"]),
        (torch_with(mps=True), "auto", [], ["mps"]),
        (torch_with(cuda="12.1"), "auto", [], ["cpu"]),
    ],
)
def test_the_device(torch, asked, ids, chosen):
    assert [device.id for device in devices.choose(torch, asked, ids)] == chosen


@pytest.mark.parametrize(
    ("torch", "asked", "ids", "cause"),
    [
        (torch_with(cuda="12.1"), "cuda", [], "no GPU is in sight: Found no NVIDIA driver on your system$"),
        (torch_with(cuda="12.1"), "auto", [0], "no GPU is in sight"),
        (torch_with(cuda="12.1", gpus=1), "cuda:1", [], "there is no GPU 1"),
        (torch_with(cuda="12.1", gpus=1), "rocm", [], r"this is torch 2.5.1 \(CUDA 12.1\)"),
    ],
)
def test_a_named_device_is_never_swapped(torch, asked, ids, cause):
    with pytest.raises(DeviceError, match=cause):
        devices.choose(torch, asked, ids)


def test_an_unknown_device_is_bad_input():
    with pytest.raises(BenchError, match="'tpu' is not a device"):
        devices.parse_device("tpu")


def test_timing_waits_for_the_device_and_leaves_out_the_first_call():
    gpu = SimpleNamespace(now=0.0, queued=5.0)  # the first call also loads the kernels

    def launch():
        gpu.queued += 0.004

    def synchronize():
        gpu.now, gpu.queued = gpu.now + gpu.queued, 0.0

    assert timing.sample(launch, synchronize, 3, lambda: gpu.now) == pytest.approx([0.004] * 3)


CUDA = {"version": "2.4.1", "cuda": "12.1", "hip": None}
REFUSED = {"message": "no", "fix": "fix"}


@pytest.mark.parametrize(
    ("facts", "first"),
    [
        ({"no_gpu": "Found no NVIDIA driver"}, ("no-driver", "warning")),
        ({"no_gpu": "Found no NVIDIA driver", "asked": "cuda", "refused": REFUSED}, ("no-driver", "error")),
        ({"no_gpu": "The NVIDIA driver on your system is too old"}, ("driver-too-old", "warning")),
        ({"no_gpu": "No CUDA GPUs", "host": {"gpu_masks": {"CUDA_VISIBLE_DEVICES": ""}}}, ("gpus-hidden", "warning")),
        ({"torch": CUDA | {"cuda": None}, "asked": "cuda", "refused": REFUSED}, ("cpu-only-torch", "error")),
        ({"asked": "rocm", "refused": REFUSED}, ("wrong-vendor", "error")),
        (
            {"devices": [{"id": "cuda:0", "name": "V100", "failure": "no kernel image"}]},
            ("arch-not-supported", "error"),
        ),
        ({"ended": "it hung for 300 seconds"}, ("device-failed", "error")),
    ],
)
def test_findings(facts, first):
    found = findings.judge({"torch": CUDA, "asked": "auto", "host": {"gpu_masks": {}}} | facts)[0]
    assert (found.id, found.level) == first
    assert found.fix


@pytest.mark.parametrize("path", sorted(BENCH.glob("*.py")), ids=lambda path: path.name)
def test_it_is_python_3_7(path):
    assert ast.parse(path.read_text(), feature_version=(3, 7)).body
