"""The runs that watch.py has recorded on a real H100, judged again."""

import json
from pathlib import Path

import pytest

from tests.gpu.watch import HEALTHY
from tests.watch.test_recorded import case_of
from torchkiln.watch.verdict import judge

H100 = Path(__file__).with_name("recorded") / "nvidia-h100-80gb-hbm3"


def recorded(name):
    return json.loads((H100 / f"{name}.json").read_text())


def findings_of(folder, name):
    return judge(case_of(folder, recorded("watched")[name])).findings


@pytest.mark.parametrize(
    ("name", "found"),
    [
        *((name, []) for name in HEALTHY),
        ("stays_on_the_cpu", ["gpu-unused"]),
        ("slow_loader", ["loader-bound", "gpu-idle"]),
        ("sleeps_between_steps", ["gpu-idle"]),
        ("kernel_waits", ["gpu-idle"]),
    ],
)
def test_each_watched_run_gets_its_findings(tmp_path, name, found):
    assert [finding.id for finding in findings_of(tmp_path, name)] == found


@pytest.mark.parametrize(("name", "advice"), [("too_large", "batch size"), ("bad_index", "CUDA_LAUNCH_BLOCKING=1")])
def test_an_error_of_the_gpu_gets_its_remedy(tmp_path, name, advice):
    [found] = findings_of(tmp_path, name)
    assert advice in found.advice
