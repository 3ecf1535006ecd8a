"""The parts of bench/ that need a GPU, with a stand-in for it."""

import ast
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from torchkiln_bench import devices, fit, measurements, precisions, sampling, timing
from torchkiln_bench.errors import BenchError, DeviceError
from torchkiln_bench.turns import Turns
from torchkiln_bench.workloads import Prepared, Workload

from torchkiln.system.assets import BENCH


def torch_with(*, cuda=None, hip=None, gpus=0, mps=False):
    def init():
        raise RuntimeError("Found no NVIDIA driver on your system. Please check")

    def properties(number):
        return SimpleNamespace(name=f"GPU {number}", major=8, minor=0, gcnArchName="gfx90a:xnack-", total_memory=1)

    gpu = SimpleNamespace(is_available=lambda: gpus > 0, device_count=lambda: gpus, get_device_properties=properties)
    gpu.init, gpu.synchronize, gpu.empty_cache = init, lambda _: None, lambda: None
    backends = SimpleNamespace(
        mps=SimpleNamespace(is_available=lambda: mps), cuda=SimpleNamespace(matmul=SimpleNamespace())
    )
    version = SimpleNamespace(cuda=cuda, hip=hip)
    return SimpleNamespace(__version__="2.5.1", version=version, cuda=gpu, backends=backends, float32=None)


@pytest.mark.parametrize(
    ("torch", "asked", "ids", "chosen"),
    [
        (torch_with(cuda="12.1", gpus=2, mps=True), "auto", [], ["cuda:0", "cuda:1"]),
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
        (torch_with(cuda="12.1"), "cuda", [], "sees no such GPU"),
        (torch_with(cuda="12.1"), "auto", [0], "sees no such GPU"),
        (torch_with(cuda="12.1", gpus=1), "cuda:1", [], "there is no GPU 1"),
        (torch_with(cuda="12.1", gpus=1), "rocm", [], "sees no such GPU"),
    ],
)
def test_a_named_device_is_never_swapped(torch, asked, ids, cause):
    with pytest.raises(DeviceError, match=cause):
        devices.choose(torch, asked, ids)


def test_gpus_outside_the_allocation_are_refused():
    torch, job = torch_with(hip="6.2", gpus=4), {"gpus": 2}
    assert [(d.id, d.architecture) for d in devices.choose(torch, "auto", [], job)][1:] == [("cuda:1", "gfx90a")]
    with pytest.raises(DeviceError, match="no GPU 2 in this allocation"):
        devices.choose(torch, "auto", [2], job)
    none = {"gpus": 0, "whole_node": False}
    assert devices.choose(torch, "auto", [], none)[0].id == "cpu"
    with pytest.raises(DeviceError, match="no GPU 0 in this allocation"):
        devices.choose(torch, "cuda", [0], none)


def test_the_drivers_own_error_is_kept():
    def init():
        raise RuntimeError("Unexpected error from cudaGetDeviceCount(). Did you run? Error 34: CUDA driver is a stub")

    assert devices.why_no_gpu(SimpleNamespace(cuda=SimpleNamespace(init=init))) == "Error 34: CUDA driver is a stub"


def test_an_unknown_device_is_bad_input():
    with pytest.raises(BenchError, match="'tpu' is not a device"):
        devices.parse_device("tpu")


def test_timing_waits_for_the_device_and_leaves_out_the_first_call():
    gpu = SimpleNamespace(now=0.0, queued=5.0)  # the first call also loads the kernels

    def launch():
        gpu.queued += 0.004

    def synchronize():
        gpu.now, gpu.queued = gpu.now + gpu.queued, 0.0

    assert timing.sample([launch], synchronize, 0, lambda: gpu.now) == [pytest.approx([0.004] * 4)]


def test_timing_leaves_out_the_cost_of_changing_steps():
    cpu = SimpleNamespace(now=0.0, last=None)

    def step(name):
        cpu.now, cpu.last = cpu.now + (0.01 if cpu.last == name else 0.02), name

    samples = timing.sample([partial(step, "a"), partial(step, "b")], lambda: None, 0, lambda: cpu.now)
    assert samples == [pytest.approx([0.01] * 4)] * 2


@pytest.mark.parametrize(
    ("architecture", "names"),
    [("sm_61", "fp32"), ("sm_70", "fp32 fp16"), ("sm_80", "fp32 tf32 fp16 bf16"), ("gfx90a", "fp32 fp16 bf16")],
)
def test_only_precisions_that_the_hardware_has(architecture, names):
    found = precisions.available(torch_with(), devices.Device("cuda:0", "GPU", architecture))
    assert [each.name for each in found] == names.split()


def test_sizes_shrink_to_fit_memory():
    def prepare(torch, size, device, dtype):
        if size > 2000:
            raise RuntimeError("CUDA out of memory. Tried to allocate 246.00 MiB")
        return Prepared(lambda: sum(range(10_000)), lambda: 0.0)

    workload, gpu = Workload("matmul", 8000, 0, 1, prepare), devices.Device("cuda:0", "GPU")
    rows = sampling.Sampler(torch_with(), gpu, check=True).within_memory(precisions.FP32, [workload], 0)
    [joined] = measurements.join(rows, {})
    assert (joined["size"], joined["shrunk_from"], joined["correct"]) == (2000, 8000, True)
    assert "shrunk to fit" in next(measurements.warnings([joined], {}))


def test_a_slow_gpu_is_flagged_and_the_peak_is_known():
    names = dict.fromkeys(("cuda:0", "cuda:1", "cuda:2"), "NVIDIA A100-SXM4-80GB") | {"cuda:3": "NVIDIA A10"}
    row = {"workload": "matmul", "precision": "bf16", "size": 8000, "flop": 156e12}
    rows = [row | {"device": name, "samples_s": [t]} for name, t in zip(names, (1, 1.03, 1.5, 4), strict=True)]
    joined = measurements.join(rows, names)
    assert (joined[0]["share_of_peak"], joined[3]["share_of_peak"]) == (0.5, None)
    assert [text.partition(" as long")[0] for text in measurements.warnings(joined, names)] == [
        "cuda:2 is slow: it takes 1.50 times"
    ]


def test_benchmarks_that_share_a_folder_alternate(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    order = []

    def take_turns(name):
        with Turns(str(tmp_path)) as floor:
            for _ in range(3):
                floor.give_way()
                order.append(name)
                time.sleep(0.2)

    with ThreadPoolExecutor() as pool:
        list(pool.map(take_turns, "ab"))
    assert "".join(order) in ("ababab", "bababa")


def test_only_a_slow_search_for_a_size_stops_short():
    assert not fit.settled(10_000, 10_050, 1 << 24, seconds=5)
    assert fit.settled(10_000, 10_050, 1 << 24, seconds=100)
    assert not fit.settled(64, 66, 1 << 24, seconds=100)
    assert not fit.settled(1024, 1031, 1030, seconds=100)  # --max itself has not been tried


@pytest.mark.parametrize("path", sorted(BENCH.rglob("*.py")), ids=lambda path: path.name)
def test_it_is_python_3_7(path):
    assert ast.parse(path.read_text(), feature_version=(3, 7)).body
