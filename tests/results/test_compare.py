import csv

import pytest


def test_a_name_is_the_newest_build_and_a_tilde_counts_back(user, save):
    save("cpu", "old", 1, 8.0)
    save("cpu", "new", 2, 2.0)
    save("cpu", "old", 3, 4.0)
    user.write("results/cpu-damaged.json", "{")
    compared = user.json("compare", "cpu~1", "cpu")
    assert (compared["rows"][0]["ratio"], compared["packages"]) == (pytest.approx(0.5), ["numpy old -> new"])
    said = user("compare", "cpu~2", "cpu", code=2).stderr
    assert "there is no cpu~2" in said
    assert "skipped: results/cpu-damaged.json" in said


def test_a_builds_quick_check_does_not_hide_a_benchmark(user, save):
    save("cpu", "a", 1, 1.0)
    save("cpu", "a", 2, 9.0, from_build=True)
    assert user.json("compare", "cpu", "cpu")["rows"][0]["a"]["median_s"] == 1.0


@pytest.mark.parametrize("no_gpu", ["no driver", None])
def test_a_lost_gpu_fails_the_gate(user, save, no_gpu):
    save("cu121", "a", 1, 1.0, size=8000, devices=[{"id": "cuda:0", "type": "cuda", "name": "A100"}])
    save("cu121", "b", 2, 1.0, no_gpu=no_gpu)
    assert "was timed on the CPU" in user("compare", "cu121~1", "cu121", "--fail-slower", "10", code=7).stderr


def test_unlike_sizes_have_no_ratio_and_cpu_timings_are_marked(user, save):
    save("cpu", "a", 1, 1.0)
    save("cu121", "b", 1, 1.0, size=128, no_gpu="no driver")
    assert user.json("compare", "cpu", "cu121")["rows"][0]["ratio"] is None
    assert "cu121 is a GPU build that saw no GPU" in user("compare", "cpu", "cu121").stdout


def test_formats_keep_text_as_text(user, save):
    save("cpu", "a", 1, 1.0, host={"name": "[bold]<b>|\x1b[2J"})
    save("cu121", "b", 1, 1.5)
    table, markdown, rows = (
        user("compare", "cpu", "cu121", "--format", f).stdout for f in ("table", "markdown", "csv")
    )
    assert "1.50" in table
    assert "[bold]<b>|?[2J" in table
    assert r"\[bold\]\<b\>\|" in markdown
    assert float(next(csv.DictReader(rows.splitlines()))["ratio"]) == pytest.approx(1.5)


def test_a_newer_format_is_refused_by_name(user, save):
    save("cpu", "a", 1, 1.0, format=9)
    assert "has format 9" in user("compare", "results/cpu-a-1.json", "cpu", code=2).stderr


STEADY = (0.99, 1.0, 1.01, 1.0, 0.99, 1.01)


@pytest.mark.parametrize(
    ("factor", "processes", "verdict", "code"),
    [
        (1.25, STEADY, "slower", 7),
        (1.16, STEADY, "slower", 0),
        (1.005, STEADY, "same", 0),
        (1.25, (1.0, 1.6, 1.01, 1.3, 0.99, 2.1), "slower", 7),
        (0.8, STEADY, "faster", 0),
        (1.25, (0.5, 0.7, 0.9, 1.1, 1.4, 2.0), "inconclusive", 0),
        (1.25, (1.0,), "inconclusive", 0),
        (3, (1.0,), "slower", 7),
    ],
)
def test_verdicts_and_the_gate(user, save, factor, processes, verdict, code):
    save("cpu", "a", 1, 1.0, processes=processes)
    save("other", "b", 1, factor, processes=processes, threads=4)
    compared = user.json("compare", "cpu", "other", "--fail-slower", "10", code=code)
    [row] = compared["rows"]
    assert row["verdict"] == verdict
    assert row["interval"][0] < factor < row["interval"][1]
    assert "the number of threads differs" in compared["cautions"]


@pytest.mark.parametrize(("turn", "verdict"), [(0.05, "slower"), (5, "inconclusive")])
def test_images_that_took_turns_are_compared_side_by_side(user, save, turn, verdict):
    drifting = (0.5, 0.9, 1.4, 2.0, 1.1)
    save("cpu", "a", 1, 1.0, processes=drifting, turn=0)
    save("other", "b", 1, 1.12, processes=drifting, turn=turn)
    assert user.json("compare", "cpu", "other")["rows"][0]["verdict"] == verdict


def test_one_disturbed_process_does_not_hide_a_slowdown_in_turns(user, save):
    save("cpu", "a", 1, 1.0, processes=(1, 1, 1.6, 1, 1), turn=0)
    save("other", "b", 1, 1.25, processes=(1,) * 5, turn=0.02)
    [row] = user.json("compare", "cpu", "other", "--fail-slower", "10", code=7)["rows"]
    assert row["interval"] == pytest.approx([1.25 / 1.01, 1.25 * 1.01])


@pytest.mark.parametrize(("processes", "noted"), [(STEADY, False), ((1.0, 1.0, 1.0, 1.4, 1.4, 1.4, 1.4), True)])
def test_a_verdict_from_a_busy_machine_says_so(user, save, processes, noted):
    save("cpu", "a", 1, 1.0, processes=STEADY)
    save("other", "b", 1, 1.25, processes=processes)
    assert ("the machine was busy" in user("compare", "cpu", "other").stdout) == noted


def test_unlike_precisions_are_not_set_against_each_other(user, save):
    save("cpu", "a", 1, 1.0)
    save("other", "b", 1, 9.0, precision="=cmd()")
    done = user("compare", "cpu", "other", "--fail-slower", "10", "--format", "csv", code=7)
    assert [(row["precision"], row["ratio"]) for row in csv.DictReader(done.stdout.splitlines())] == [
        ("fp32", ""),
        ("'=cmd()", ""),
    ]
    assert "share no workload" in done.stderr


@pytest.mark.parametrize(
    ("seconds", "machine", "verdict", "code"),
    [(1.5, 1.5, "inconclusive", 0), (1.5, 1.0, "slower", 7), (1.0, 1 / 1.5, "slower", 7), (1.0, 1.02, "same", 0)],
)
def test_the_machines_drift_is_not_blamed_on_a_build(user, save, seconds, machine, verdict, code):
    for name, scale, best in (("cpu", 1.0, 1.0), ("other", seconds, machine)):
        save(name, name, 1, scale, processes=(1, 1, 1), reference={"kernel": "6", "threads": 2, "best_s": [best]})
    compared = user.json("compare", "cpu", "other", "--fail-slower", "10", code=code)
    assert (compared["rows"][0]["verdict"], compared["rows"][0]["machine"]) == (verdict, machine)
    assert ("ratios are corrected" in str(compared["cautions"])) == (abs(machine - 1) > 0.1)


def test_a_correction_from_one_process_is_not_relied_on(user, save):
    for name, seconds, best in (("cpu", 1.0, 1.0), ("other", 2.4, 1.5)):
        save(name, name, 1, seconds, reference={"kernel": "6", "threads": 2, "best_s": [best]})
    assert user.json("compare", "cpu", "other")["rows"][0]["verdict"] == "inconclusive"


def test_a_lucky_sample_on_a_busy_machine_raises_no_alarm(user, save):
    reference = {"kernel": "6", "threads": 2, "best_s": [1.0]}
    save("cpu", "a", 1, 1.0, processes=(1, 1.4, 1.5, 1.6), reference=reference)
    save("other", "b", 1, 1.0, processes=(1.45, 1.5, 1.5, 1.6), reference=reference)
    said = user("compare", "cpu", "other", "--fail-slower", "10").stdout
    assert "inconclusive" in said
    assert "lets them take turns" in said


def test_earlier_runs_say_how_far_a_machine_varies(user, save):
    save("cpu", "a", 8, 1.0, processes=STEADY)
    save("other", "b", 9, 1.35, processes=STEADY)
    user("compare", "cpu", "other", "--fail-slower", "10", code=7)
    for day, seconds in enumerate((1.0, 1.4, 1.1), 1):
        save("cpu", "a", day, seconds, processes=STEADY)
    said = user("compare", "cpu", "other", "--fail-slower", "10").stdout
    assert "inconclusive" in said
    assert "bench --image out/builds/cpu-a.sif,out/builds/other-b.sif` lets them take turns" in said


def test_one_busy_process_does_not_prove_a_slowdown(user, save):
    save("cpu", "a", 1, 1.0)
    save("cpu", "b", 2, 1.8, jitters=(1, 1.7, 2))
    assert user.json("compare", "cpu~1", "cpu")["rows"][0]["verdict"] == "inconclusive"


def test_the_users_step_is_judged_as_finely_as_a_matmul(user, save):
    step = {"workload": "train:step", "precision": "", "size": 0, "tflops": None}
    save("cpu", "a", 1, 1.0, processes=STEADY, row=step)
    save("cpu", "b", 2, 1.25, processes=STEADY, row=step)
    assert "train:step" in user("compare", "cpu~1", "cpu", "--fail-slower", "10", code=7).stderr
