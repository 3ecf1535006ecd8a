"""What can be said of Arm machines and files without running on one."""

import struct

import pytest

from bench import facts, hardware
from torchkiln.catalog.flavors import flavors_for
from torchkiln.catalog.platforms import find_platform
from torchkiln.conda.first_use import own_lock
from torchkiln.image.packages.page_size import fits_pages
from torchkiln.system.errors import Unavailable

ARM = find_platform("linux-aarch64")
CORE = "processor\t: 0\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {}\n\n"


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("parts", "chip", "name"),
    [
        (["0xd4f", "0xd4f"], "jep106:036b:0241\n", "NVIDIA Grace (Arm Neoverse V2)"),
        (["0xd4f"], "", "Arm Neoverse V2"),
        (["0xd87", "0xd85"], "", "Arm Cortex-A725 and Arm Cortex-X925"),
        (["0xfff"], "", "Arm core 0x41:0xfff"),
    ],
)
def test_the_names_of_cpus(tmp_path, parts, chip, name):
    files = {"proc/cpuinfo": "".join(map(CORE.format, parts)), "sys/devices/soc0/soc_id": chip}
    assert facts.cpu_name(machine(tmp_path, files)) == name


def test_the_two_memories_of_a_gh200_are_kept_apart(tmp_path):
    files = {"proc/meminfo": "MemAvailable:  500 kB\n"}
    for number, (cpus, free) in enumerate([("0-71", 390), ("", 100)]):
        files[f"sys/devices/system/node/node{number}/cpulist"] = f"{cpus}\n"
        files[f"sys/devices/system/node/node{number}/meminfo"] = f"Node {number} MemFree:  {free} kB\n"
    assert facts.free_host_memory(machine(tmp_path, files)) == 400 << 10
    title = hardware.device_title({"name": "NVIDIA GH200 480GB", "memory": 95 << 30})
    assert title == "NVIDIA GH200 480GB, with 95 GiB of GPU memory"
    assert hardware.peak_tflops("NVIDIA GH200 480GB", "bf16") == hardware.peak_tflops("NVIDIA H100", "bf16")


def test_the_doctor_suggests_only_flavors_that_arm_has(monkeypatch):
    for name, gpus in hardware.ARM_SUGGESTIONS.items():
        flavor = flavors_for(ARM)[name]
        assert gpus.split() == flavor.variants[0].architectures(flavor.series[-1].last)
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    assert [hardware.fitting_flavor(["sm_90"], cuda) for cuda in (11, 12)] == [None, "cu126"]


@pytest.mark.parametrize(
    ("processor", "address", "alignment", "fits"),
    [(183, 0x10000, 0x10000, True), (183, 0x1000, 0x1000, False), (183, 0x1000, 0x10000, False), (62, 0, 0x1000, True)],
)
def test_which_libraries_fit_large_pages(processor, address, alignment, fits):
    header = struct.pack("<5s13xH12xQ16xH6x", b"\x7fELF\x02", processor, 64, 1)
    assert fits_pages(header + struct.pack("<I4x2Q24xQ", 1, 0, address, alignment), ARM) is fits


def test_a_base_that_was_never_solved_needs_a_network(project):
    with pytest.raises(Unavailable, match="the base for linux-aarch64 has not been solved"):
        own_lock(project, "base", ARM, offline=True)
