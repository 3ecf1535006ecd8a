"""A real two-node Slurm, Lmod, and a real CPU image with a few more packages."""

import json
import os
import re
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.released import RELEASED
from tests.support.slurm import UNCHECKED, listed, wait_until

pytestmark = pytest.mark.slow

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SUBMIT = ("submit", "--image", "cpu")


def test_a_job_checks_its_node_and_gets_its_arguments_exactly(me):
    words = ["a b", "", "$HOME", "`x`", "'\"\\", "*", ":", "--help", "--", "two\r\n#SBATCH --hold", "é"]
    code = (
        "import json, os, sys, torch; x = torch.ones(1, requires_grad=True); x.sum().backward();"
        "print(json.dumps([sys.argv[1:], os.environ['TRITON_CACHE_DIR']]));"
        "sys.exit(42)"
    )
    options = ("--wait", "--sbatch=--export=NONE", "--sbatch", 'comment=a "b" #c')
    done = me(*SUBMIT, *options, "--", "python", "-c", code, *words, code=42)
    assert "[device-works]" in done.stdout
    arguments, cache = json.loads(re.search(r"^\[\[.*", done.stdout, re.MULTILINE)[0])
    assert arguments == words
    assert cache.startswith("/tmp/torchkiln-")
    assert not Path(cache).parent.exists()
    last = me.json("jobs")["jobs"][-1]
    assert (last["state"], last["exit_code"]) == ("FAILED", 42)
    assert "out/builds/cpu-" in (me.folder / last["script"]).read_text()
    assert 'Comment=a "b" #c' in me.shell("scontrol", "show", "job", last["id"]).stdout


def test_each_command_has_its_own_device_and_log(me):
    # None ends before all four have started, so no GPU can serve two of them.
    meet = 'echo "$CUDA_VISIBLE_DEVICES"; touch met-{}; until [ "$(ls met-* | wc -l)" = 4 ]; do sleep 0.2; done'
    me.write("sweep.txt", "\r\n".join([*map(meet.format, range(4)), "# a comment", "", "exit 3"]))
    ended = me.json(*UNCHECKED, "--gpus", "4", "--each", "sweep.txt", "--time", "2", "--wait", code=1)
    logs = me.folder / ended["log"].removesuffix(".log")
    assert sorted((logs / f"{n}.log").read_text() for n in range(1, 5)) == ["0\n", "1\n", "2\n", "3\n"]
    summary = (me.folder / ended["log"]).read_text()
    assert "command 5 failed with exit code 3: exit 3" in summary
    assert "4 of 5 commands succeeded" in summary


def test_one_bad_node_of_two_gives_the_doctors_code(me):
    fault = "import os, sys\nif os.environ['SLURMD_NODENAME'] == 'n1': sys.modules['torch'] = None\n"
    me.write("bad/sitecustomize.py", fault)
    said = me(*SUBMIT, "--nodes", "2", "--distributed", "--wait", "--", "true", code=6, APPTAINERENV_PYTHONPATH="bad")
    assert "[torch-import-failed]" in said.stdout
    assert "[device-works]" in said.stdout


def test_a_chained_job_waits_and_outlives_a_cancelled_one(me):
    first = me(*UNCHECKED, "--", "sleep", "600").stdout.strip()
    second = me(
        *UNCHECKED, "--after-any", first, "--partition", "gpu", "--", "true", SBATCH_PARTITION="gone"
    ).stdout.strip()
    wait_until(lambda: listed(me, first)["state"] == "RUNNING" and listed(me, second)["reason"] == "Dependency")
    me("jobs", "--cancel", first)
    wait_until(lambda: listed(me, second)["state"] == "COMPLETED")
    assert re.search(rf"{first} +cpu +CANCELLED .* logs/cpu-{first}.log", me("jobs").stdout)


def test_a_job_that_slurm_has_forgotten_is_read_from_its_log(me):
    record = json.loads((RELEASED / "project/logs/.jobs/1.json").read_text())
    me.write("logs/.jobs/9999.json", json.dumps(record | {"id": "9999", "log": "old.log"}))
    me.write("old.log", "slurmstepd: error: *** JOB 9999 ON n1 CANCELLED AT 2026-01-01 DUE TO TIME LIMIT ***\n")
    old = listed(me, "9999")
    assert (old["state"], old["exit_code"]) == ("TIMEOUT", 124)


def test_limits_come_from_slurm_and_init_drafts_them(me, user):
    assert "allows 1:00:00, not 2:00:00" in me(*SUBMIT, "--time", "2h", "--", "true", code=2).stderr
    assert "Invalid partition" in me(*SUBMIT, "--partition", "gone", "--", "true", code=4).stderr
    assert user.json("init", SLURM_CONF=me.env["SLURM_CONF"])["written"] == ["envs/environment.yml", "torchkiln.toml"]
    assert 'partitions.gpu.gpus]\na100 = "sm_80"' in (user.folder / "torchkiln.toml").read_text()
    assert 'hosts = "^test$"' in (user.folder / "torchkiln.toml").read_text()
    assert user.json("flavors")["best"] == "cu126"


def test_a_saved_script_loads_its_runtime_from_a_module(me, toolchain):
    if not Path("/etc/profile.d/lmod.sh").exists():
        pytest.skip("needs Lmod")
    me.write("modules/runtime/1.lua", f'prepend_path("PATH", "{toolchain}")\nsetenv("FROM_MODULE", "yes")\n')
    profile = '[sites.own]\nruntime = "apptainer"\nmodules = ["runtime/1"]\nruntime_options = ["--userns"]\n'
    settings = me.write("torchkiln.toml", profile)
    home = me.write("home/.bash_profile", 'module use "$PWD/modules"\n').parent
    try:
        asked = (*UNCHECKED, "--site", "own", "--script-only", "--", "sh", "-c", 'echo "$FROM_MODULE" > loaded')
        me.write("job.sh", me(*asked, PATH="").stdout)
    finally:
        settings.unlink()
    me.shell("sbatch", "--wait", "job.sh", HOME=str(home))
    assert (me.folder / "loaded").read_text() == "yes\n"


def test_a_submitted_benchmark_is_compared(me):
    me("bench", "--image", "cpu,cpu", "--site", "generic", "--quick", "--no-check", "--wait")
    first, second = (me.folder / "results").glob("*.json")
    assert json.loads(first.read_text())["host"]["slurm_job"]
    assert me.json("compare", first, second)["rows"][0]["interval"]


def test_bus_bandwidth_across_two_nodes(me):
    said = me("bench", "--image", "cpu", "--nodes", "2", "--quick", "--no-check", "--wait", "--output", "two.json")
    assert re.search(r"2 x cpu on 2 nodes\n.*bus bandwidth [\d.]+ GB/s \(TCP\)", said.stdout)
    row = json.loads((me.folder / "two.json").read_text())["measurements"][-1]
    assert (row["correct"], row["transport"], row["nodes"]) == (True, "TCP", 2)
    assert row["bus_gb_per_s"] == pytest.approx(row["gb_per_s"])


def test_a_gpu_outside_the_job_is_refused_before_the_queue(me):
    asked = ("bench", "--image", "cpu", "--site", "generic", "--gpus", "2", "--no-check", "--script-only", "--gpu-ids")
    assert "--gpu-ids names GPU 2, and the job holds 2" in me(*asked, "0,2", code=2).stderr
    assert "--gpu-ids=0,1" in me(*asked, "0,1").stdout


def test_a_model_is_downloaded_and_then_loaded_offline(me, dead_address):
    [model] = me.json("download", "--model", MODEL)["models"]
    assert not list(Path(model["path"]).rglob("*.onnx"))
    code = f"import transformers; print('width', transformers.AutoModel.from_pretrained({MODEL!r}).config.hidden_size)"
    assert "width 384" in me(*UNCHECKED, "--wait", "--", "python", "-c", code, HF_ENDPOINT=dead_address).stdout
    assert "does not answer" in me("download", "--model", MODEL, code=3, HF_ENDPOINT=dead_address).stderr


def test_a_model_that_is_downloaded_by_its_commit_loads_offline_by_its_name(me, tmp_path):
    asked = ("download", "--model", MODEL, "--include", "config.json")
    commit = Path(me.json(*asked, HF_HUB_CACHE=str(tmp_path / "newest"))["models"][0]["path"]).name
    mine = {"HF_HUB_CACHE": str(tmp_path / "pinned")}
    me(*asked, "--revision", commit, **mine)
    load = f"import huggingface_hub as hub; path = hub.hf_hub_download({MODEL!r}, 'config.json')"
    code = f"{load}; import os; print(os.environ['HF_HUB_OFFLINE'], path)"
    assert re.search(
        f"1 {tmp_path}/pinned/.*{commit}", me(*UNCHECKED, "--wait", "--", "python", "-c", code, **mine).stdout
    )


def test_a_shell_on_a_node(me):
    asked = ("shell", "--image", "cpu", "--no-check", "--gpus", "1")
    done = me(*asked, stdin='echo "$SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $(command -v python)"; exit 7', code=7)
    assert re.fullmatch(r"n\d \d /opt/env/bin/python\n", done.stdout)


def test_a_notebook_cell_runs_in_the_kernel(me, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    name = me.json("kernel", "--image", "cpu", "--env", "TAGS=a, $(b)")["name"]
    manager, client = start_new_kernel(kernel_name=name, cwd=str(me.folder))
    try:
        cell = {"answer": "(__import__('sys').prefix, __import__('torch').ones(3).sum().item())"}
        cell["tags"] = "__import__('os').environ['TAGS']"
        reply = client.execute("", user_expressions=cell, reply=True, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel()
    shown = {name: value["data"]["text/plain"] for name, value in reply["content"]["user_expressions"].items()}
    assert shown == {"answer": "('/opt/env', 3.0)", "tags": "'a, $(b)'"}


def test_monitoring_says_that_the_gpu_was_never_used(me):
    tools = me.write("tools/nvidia-smi", "#!/bin/sh\necho '0, 0, GPU-a'\n")
    tools.chmod(0o755)
    path = f"{tools.parent}:{os.environ['PATH']}"
    assert "never used the GPU" in me("run", "--image", "cpu", "--monitor", "--", "sleep", "1", PATH=path).stderr
    assert (
        "never used the GPU" in me(*UNCHECKED, "--gpus=1", "--monitor", "--wait", "--", "sleep", "1", PATH=path).stdout
    )


@pytest.mark.thorough
def test_fit(me):
    me.write(
        "steps.py",
        "import os, torch\n"
        "def real(size): torch.empty(size, 1 << 20, dtype=torch.uint8)\n"
        "def pretend(size):\n"
        "    if size > 100: os.kill(os.getpid(), 9)\n"
        "    if size > 77: raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')\n"
        "def broken(size): size.shape\n"
        "def quits(size): os._exit(0)\n",
    )
    assert 450 < me.json("fit", "--image", "cpu", "steps:real", "--memory", "500M")["largest"] <= 500
    found = me.json("fit", "--image", "cpu", "steps:pretend")
    assert (found["largest"], found["recommended"], found["limited_by"]) == (77, 69, "memory")
    assert "no attribute 'shape' (steps.py:6)" in me("fit", "--image", "cpu", "steps:broken", code=4).stderr
    assert "it exited" in me("fit", "--image", "cpu", "steps:quits", code=4).stderr
