"""The GPU findings. These samples are made up, in the formats of the vendors' tools; tests/gpu has real ones."""

import os

import pytest

from torchkiln.watch.findings.case import Case
from torchkiln.watch.findings.idleness import reason_to_stop
from torchkiln.watch.record import MOST_SPANS, Gpu, Rank, Span, Standstill, Task, joined, write_task
from torchkiln.watch.smi import own_gpus
from torchkiln.watch.verdict import judge

BUSY, IDLE, LIGHT, SPINNING = (97, 270), (0, 55), (12, 70), (100, 69)


def nvidia_smi(*gpus):
    return "".join(f"{n}, {use}, GPU-{n}a6f, {watts}.00, 300.00, 1024, 81920\n" for n, (use, watts) in enumerate(gpus))


def amd_smi(*gpus):
    return "\n".join(
        [
            "gpu,gfx_activity,umc_activity,mm_activity,vcn_activity,socket_power,gfx_voltage,total_vram,used_vram",
            *(f"{n},{use},3,N/A,\"[0, 0, 'N/A']\",{watts},N/A,81920,1024" for n, (use, watts) in enumerate(gpus)),
            "\ngpu,max_power,min_power,socket_power",
            *(f"{n},300,0,300" for n in range(len(gpus))),
        ]
    )


def rocm_smi(*gpus):
    return "\n".join(
        [
            "WARNING: AMD GPU device(s) is/are in a low-power state. Check power control/runtime_status\n",
            "device,Max Graphics Package Power (W),Average Graphics Package Power (W),GPU use (%),GFX Activity,"
            "VRAM Total Memory (B),VRAM Total Used Memory (B)",
            *(f"card{n},300.0,{watts}.0,{use},203885505,{80 << 30},{1 << 30}" for n, (use, watts) in enumerate(gpus)),
        ]
    )


TOOLS = {"nvidia-smi": nvidia_smi, "amd-smi": amd_smi, "rocm-smi": rocm_smi}


def task_with(phases, tool=nvidia_smi):
    """Each phase has its seconds, what the program did, and each GPU's use and power."""
    task = Task("n1", 0, 0, cpus=8)
    for seconds, activity, *gpus in phases:
        for _ in range(seconds // 10):
            task.add(Span(task.seen, 10, 10, 1 << 30, {activity: 10}, own_gpus(tool(*gpus), "")))
            task.seen += 10
    return task


@pytest.mark.parametrize("tool", TOOLS.values())
def test_each_tool_gives_the_same_figures(tool):
    assert own_gpus(tool(IDLE, BUSY), "1") == {"1": Gpu(97, 97, 270, 300, 1 << 30, 80 << 30)}


@pytest.mark.parametrize(
    ("mask", "allotted", "ours"),
    [("1,3", "1,3", "13"), ("GPU-2a6f", "", "2"), ("0,1", "2,3", "23"), ("MIG-2a6f", "", ""), ("", "", "0123")],
)
def test_only_the_jobs_own_gpus_count(mask, allotted, ours):
    assert list(own_gpus(nvidia_smi(*[BUSY] * 4), mask, allotted)) == list(ours)


@pytest.mark.parametrize(
    "text", ["0, [N/A], GPU-a, 60.1, 300.00, [N/A], [N/A]", "NVIDIA-SMI has failed because it couldn't communicate", ""]
)
def test_a_gpu_that_cannot_be_sampled_is_not_called_unused(text):
    assert own_gpus(text, "0") == {}


@pytest.mark.parametrize(("memory", "is_used"), [("0", False), ("529", True), ("[N/A]", True)])
def test_the_use_that_the_last_job_left_behind_does_not_count(memory, is_used):
    assert own_gpus(f"0, 100, GPU-a, 124.00, 700.00, {memory}, 81559", "0")["0"].is_used == is_used


@pytest.mark.parametrize("tool", TOOLS.values())
@pytest.mark.parametrize(
    ("state", "phases", "found"),
    [
        ("COMPLETED", [(60, "computing", IDLE)], {"gpu-unused": [0]}),
        ("RUNNING", [(400, "computing", IDLE)], {"gpu-unused": [0]}),
        ("RUNNING", [(90, "computing", BUSY, IDLE, IDLE)], {"gpu-unused": [1, 2]}),
        ("COMPLETED", [(600, "computing", BUSY, LIGHT)], {"gpu-idle": [1]}),
        ("COMPLETED", [(600, "computing", SPINNING)], {"gpu-idle": [0]}),
        ("RUNNING", [(7200, "computing", BUSY), (400, "computing", IDLE)], {"gpu-idle": [0]}),
        ("RUNNING", [(200, "computing", IDLE)], {}),
        ("FAILED", [(100, "computing", IDLE)], {"crashed": []}),
        ("COMPLETED", [(3000, "computing", IDLE), (300, "computing", BUSY)], {}),
        ("COMPLETED", [(600, "computing", (20, 250))], {}),
        ("RUNNING", [(100, "computing", BUSY), (500, "saving", IDLE)], {}),
        ("COMPLETED", [(300, "computing", BUSY, BUSY), (200, "computing", LIGHT, SPINNING)] * 9, {}),
    ],
)
def test_a_gpu_is_judged_by_its_use_and_its_power(tool, state, phases, found):
    findings = judge(Case(state, int(state == "FAILED"), [task_with(phases, tool)])).findings
    assert {each.id: [gpu["index"] for gpu in each.details.get("gpus", ())] for each in findings} == found


@pytest.mark.parametrize(("gpu", "found"), [(BUSY, []), ((50, 150), ["loader-bound"])])
def test_waiting_for_the_loader_is_no_fault_while_the_gpu_is_busy(gpu, found):
    task = task_with([(300, "loader", gpu)])
    task.ranks = [Rank(0, [], "loader", {"loader": 200, "computing": 100}, workers=2)]
    assert [finding.id for finding in judge(Case("COMPLETED", 0, [task])).findings] == found


def test_ranks_that_spin_in_nccl_wait_for_the_odd_one_out():
    task = task_with([(600, "computing", *[BUSY] * 4), (400, "computing", SPINNING, SPINNING, IDLE, SPINNING)])
    task.ranks = [Rank(n, [("train.py", 31 if n == 2 else 40, "step")], "computing", {}) for n in range(4)]
    task.standstill = Standstill(600, 1000, cores=3, ranks=task.ranks)
    [found] = judge(Case("RUNNING", None, [task])).findings
    assert (found.id, found.details["rank"], found.details["line"]) == ("stalled", 2, 31)


def test_a_job_is_stopped_only_if_the_gpus_of_every_node_idle():
    idle, busy = task_with([(600, "computing", IDLE)]), task_with([(600, "computing", BUSY)])
    busy.gpus_idle_since = 600
    assert reason_to_stop([idle], 600, 300) == "its GPUs had been idle for 10 min"
    assert reason_to_stop([idle], 600, 900) == reason_to_stop([idle, busy], 600, 300) == ""


def test_a_long_job_takes_no_more_disk_and_loses_no_time(tmp_path):
    task = task_with([(5000, "computing", *[BUSY] * 8), (5000, "loader", *[IDLE] * 8)])
    write_task(tmp_path / "task.json", task)
    whole = joined(task.spans)
    assert (len(task.spans), whole.activities) == (MOST_SPANS, {"computing": 5000, "loader": 5000})
    assert whole.gpus["0"].use == pytest.approx(97 / 2)
    assert (tmp_path / "task.json").stat().st_size < 300_000


@pytest.mark.slow
@pytest.mark.parametrize("name", TOOLS)
def test_monitor_asks_whichever_tool_there_is(tiny, tmp_path, name):
    user = tiny(tmp_path / "project")
    user.write(f"tools/{name}", f"#!/bin/sh\ncat <<'END'\n{TOOLS[name](BUSY, IDLE)}\nEND\n").chmod(0o755)
    said = user("run", "--monitor", "--", "false", code=1, PATH=f"{user.folder}/tools:{os.environ['PATH']}").stderr
    assert "97% busy on average, 97% at most, 270 W of 300 W" in said
    assert "1 of 2 GPUs were never used" in said
