"""The findings for real runs of program.py on Slurm, which record.py has kept."""

import json
import re

import pytest

from tests.watch.record import FAULTY, HEALTHY, HERE, RECORDED
from torchkiln.watch.findings.case import read_case
from torchkiln.watch.verdict import closing_lines, judge, judge_by_cause


def line_of(fault):
    lines = (HERE / "program.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(f"# the fault of {fault}"))


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def unpacked(folder, name, *, samples=True):
    return case_of(folder, recorded(name), samples=samples)


def case_of(folder, run, *, samples=True):
    (folder / "watch").mkdir(parents=True)
    for file, text in run["samples"].items() if samples else ():
        (folder / "watch" / file).write_text(text)
    (folder / "job.log").write_text("\n".join(run["log"]))
    return read_case(run["state"], run["code"], folder / "watch", folder / "job.log")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_gets_no_finding(tmp_path, name):
    case = unpacked(tmp_path, name)
    assert case.ranks
    assert case.state == ("TIMEOUT" if name.endswith("out_of_time") else "COMPLETED")
    assert (judge(case).findings, recorded(name)["found_while_running"]) == ([], [])


EXPECTED = {
    "slow_loader": {"id": "loader-bound", "workers": 0, "cpus": 4},
    "slow_workers": {"id": "loader-bound", "workers": 3, "cpus": 4},
    "many_small_files": {"id": "loader-bound", "workers": 1},
    "hangs": {"id": "stalled", "rank": 0, "line": line_of("hangs")},
    "hangs_with_the_gil": {"id": "stalled", "line": line_of("hangs_with_the_gil")},
    **{
        name: {"id": "stalled", "rank": 1, "waiting_ranks": [0], "line": line_of("one_rank_hangs")}
        for name in ("hang_across_nodes", "hang_under_torchrun", "collective_times_out")
    },
    "one_rank_raises": {"id": "crashed", "rank": 1, "line": line_of("one_rank_raises")},
    "one_rank_segfaults": {"id": "crashed", "rank": 1, "exception": "Segmentation fault", "line": line_of("segfaults")},
    "segfaults": {"id": "crashed", "file": "/project/program.py", "line": line_of("segfaults")},
    "worker_raises": {"id": "crashed", "exception": "KeyError: 'label'", "line": line_of("worker_raises")},
    "outgrows_its_job": {"id": "out-of-memory", "memory": "host"},
    "cannot_allocate": {"id": "out-of-memory", "memory": "host", "line": line_of("cannot_allocate")},
    "fills_shared_memory": {"id": "out-of-memory", "memory": "shared"},
    "asks_for_too_much": {"id": "over-requested", "mem": "1G", "time": "5m"},
}


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_gets_its_finding_and_no_other(tmp_path, name):
    [found] = (finding.as_json() for finding in judge(unpacked(tmp_path, name)).findings)
    assert {key: found[key] for key in EXPECTED[name]} == EXPECTED[name]


@pytest.mark.parametrize("name", ["one_rank_raises", "cannot_allocate"])
def test_a_job_that_was_not_watched_is_judged_by_its_log(tmp_path, name):
    assert judge(unpacked(tmp_path, name, samples=False)).findings[0].details["line"] == EXPECTED[name]["line"]


@pytest.mark.parametrize(
    ("name", "data", "advised"),
    [
        ("many_small_files", "", ["pack`", "--stage"]),
        ("many_small_files", "packed", ["--stage"]),
        ("many_small_files", "staged", []),
        ("slow_workers", "", []),
        ("slow_loader", "", []),
    ],
)
def test_only_a_job_that_waits_for_small_files_is_told_to_pack_or_stage(tmp_path, name, data, advised):
    case = unpacked(tmp_path, name)
    case.tasks[0].data = data
    assert re.findall("pack`|--stage", judge(case).findings[0].advice) == advised


def test_the_log_has_every_ranks_stack_if_the_time_limit_ended_it(tmp_path):
    unpacked(tmp_path, "hang_across_nodes")
    text = "\n".join(closing_lines("7", "TIMEOUT", None, tmp_path, tmp_path / "job.log", False))
    assert re.search(r"(?s)stack of rank 0 .*stack of rank 1 .*verdict on job 7: it reached its time limit", text)
    assert recorded("hang_across_nodes")["found_while_running"] == ["stalled"]


def test_an_array_is_summed_up_by_cause(tmp_path):
    names = ["plain", "segfaults", "cannot_allocate", "segfaults", "segfaults", "worker_raises", "asks_for_too_much"]
    verdict = judge_by_cause({n: unpacked(tmp_path / str(n), name) for n, name in enumerate(names)}, "task")
    found = [(finding.id, finding.details["tasks"]) for finding in verdict.findings]
    assert found == [("crashed", [1, 3, 4]), ("out-of-memory", [2]), ("crashed", [5])]
    assert verdict.findings[0].summary.startswith("tasks 1,3-4")


@pytest.mark.parametrize("text", ["", "{", "[]", '{"format": 1}', '{"format": 99}', "\0" * 99])
def test_a_damaged_record_is_left_out(tmp_path, text):
    unpacked(tmp_path, "plain")
    (tmp_path / "watch/other.json").write_text(text)
    assert len(read_case("COMPLETED", 0, tmp_path / "watch", tmp_path / "job.log").tasks) == 1
