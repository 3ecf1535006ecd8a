"""The self-test and the report, in the real cpu starter, and the recorded reports of other machines."""

import json
import socket
from pathlib import Path

import pytest
from torchkiln_bench import findings, report
from torchkiln_bench.selftest.remedies import remedy_for

from tests.support.user import REPOSITORY
from torchkiln.results.model import Fit, Result
from torchkiln.system.records import read_record

H100 = REPOSITORY / "tests/gpu/recorded/nvidia-h100-80gb-hbm3"
RECORDED = sorted(REPOSITORY.glob("tests/gpu/recorded/*"))
ON_A_CPU = {
    *("device", "convolution", "batch-norm", "attention-math", "attention-flash", "mixed-precision", "data-loader"),
    *("checkpoint", "compile", "extension", "numpy", "torchvision", "torchaudio", "collective"),
}
# Each fault breaks one check. Python runs this as it starts.
FAULTS = """
import os, signal, sys
name = "".join(sys.argv[-1:])
if "data-loader" in name: os.kill(os.getpid(), signal.SIGSEGV)
if "checkpoint" in name: os._exit(0)
if "torchvision" in name:
    import torchvision.ops
    torchvision.ops.nms = lambda boxes, *_: boxes[:2, 0].long()
"""


@pytest.mark.slow
@pytest.mark.thorough
def test_one_command_records_a_machine_whose_self_test_passes(real):
    """The image stands for a GPU machine: it has a Python with torch, and nothing of torchkiln's is installed in it."""
    real("run", "--bind", REPOSITORY, "--", REPOSITORY / "run", "gpu", "recorded", HF_TOKEN="made-up")
    sent = json.loads((real.folder / "recorded/report.json").read_text())
    assert {check["id"] for check in sent["checks"] if check["status"] == "passed"} == ON_A_CPU
    assert all(check["reason"] and check["remedy"] for check in sent["checks"] if check["id"] not in ON_A_CPU)
    test_a_recorded_machine_gives_the_same_findings_again(real.folder / "recorded")


@pytest.mark.slow
@pytest.mark.thorough
def test_a_broken_image_fails_with_the_right_remedies(real):
    real.write("faults/sitecustomize.py", FAULTS)
    no_compiler = f"--bind={real.write('not-a-program', '')}:/usr/bin/ninja"
    asked = ("doctor", "--report=sent.json", "--env=PYTHONPATH=faults", "--env=CXX=/gone", no_compiler)
    failed = {check["id"]: check for check in real.json(*asked, code=6)["checks"] if check["status"] == "failed"}
    assert failed.keys() == {"data-loader", "checkpoint", "torchvision", "compile", "extension"}
    assert "crashed with signal 11" in failed["data-loader"]["reason"]
    assert "exited before it had an answer" in failed["checkpoint"]["reason"]
    assert "the result is wrong" in failed["torchvision"]["reason"]
    assert "--upgrade-package torchvision" in failed["torchvision"]["remedy"]
    assert all("compiler = true" in failed[name]["remedy"] for name in ("compile", "extension"))
    assert json.loads((real.folder / "sent.json").read_text())["versions"]["flavor"] == "cpu"


@pytest.mark.parametrize("folder", RECORDED, ids=lambda folder: folder.name)
def test_a_recorded_machine_gives_the_same_findings_again(folder):
    sent = json.loads((folder / "report.json").read_text())
    assert [each.id for each in findings.judge(sent["facts"])] == [each["id"] for each in sent["findings"]]
    for name, kind in (("result", Result), ("fit", Fit)):
        assert not (folder / f"{name}.json").exists() or read_record(kind, folder / f"{name}.json", name, "")


def test_a_report_has_no_name_home_or_secret(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node7.lab.example")
    for name, value in {"USER": "ada", "LOGNAME": "ada", "HOME": "/home/a/ada", "WANDB_API_KEY": "k3y-1"}.items():
        monkeypatch.setenv(name, value)
    said = {
        "/home/a/ada/.triton": "~/.triton",
        "/tmp/torchinductor_ada on node7": "/tmp/torchinductor_USER on HOST",
        "https://me:pw@example.org/x?key=k3y-1": "https://example.org/x?key=SECRET",
        f"{Path.cwd()}/train.py": "/project/train.py",
        "adapter cuda:0": "adapter cuda:0",
    }
    assert report.anonymous({"texts": list(said)}, set()) == {"texts": list(said.values())}


def test_a_user_who_is_called_like_a_package_is_hidden_only_in_paths(monkeypatch):
    monkeypatch.setenv("USER", "ray")
    assert report.anonymous(["ray fails in /scratch/ray/x"], {"ray"}) == ["ray fails in /scratch/USER/x"]


@pytest.mark.parametrize(
    ("reason", "remedy"),
    [
        ("/usr/bin/ld: cannot find -lcuda: No such file or directory", "LD_LIBRARY_PATH"),
        ("Python.h:44:10: fatal error: crypt.h: No such file or directory", "libxcrypt"),
        ("RuntimeError: Cannot find a working triton installation", "pip install triton"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", "/dev/shm"),
        ("it hung for 300 seconds", "longer --timeout"),
        ("ValueError: something new", "the check's own"),
    ],
)
def test_a_known_cause_has_its_own_remedy(reason, remedy):
    assert remedy in remedy_for(reason, "the check's own")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("empty_mask", "gpus-hidden"),
        ("mask_beyond_the_node", "gpus-hidden"),
        ("unknown_uuid", "gpus-hidden"),
        ("missing_device", "device-missing"),
        ("stub_driver", "driver-broken"),
        ("no_memory", "gpu-busy"),
    ],
)
def test_the_doctor_names_each_fault_that_was_provoked_on_a_real_gpu(name, cause):
    found = findings.judge(json.loads((H100 / "provoked.json").read_text())[name]["facts"])
    assert [finding.id for finding in found if finding.level != "ok"] == [cause]
