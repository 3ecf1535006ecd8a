import csv
import json

import pytest


@pytest.fixture
def save(user):
    """Writes a made-up result; these tests are about the arithmetic and the naming."""

    def write(name, build, day, seconds, **changes):
        measurement = {"workload": "matmul", "precision": "fp32", "size": changes.pop("size", 64), "device": "cpu"}
        measurement |= {"median_s": seconds, "tflops": 1 / seconds, "samples_s": [seconds]}
        result = {
            "format": 1,
            "created": f"2026-01-{day:02}T00:00:00+00:00",
            "build": {"name": name, "id": build, "kind": "sif", "variant": name},
            "torch": {"version": "2.5.1", "cuda": None, "hip": None},
            "python": "3.10.1",
            "host": {"name": "node"},
            "devices": [{"id": "cpu", "type": "cpu", "name": "Xeon"}],
            "no_gpu": None,
            "threads": 2,
            "measurements": [measurement | {"relative_error": 0, "correct": True}],
            "packages": {"numpy": build},
        }
        user.write(f"results/{name}-{build}-{day}.json", json.dumps(result | changes))

    return write


def test_a_name_is_the_newest_build_and_a_tilde_counts_back(user, save):
    save("cpu", "old", 1, 8.0)
    save("cpu", "new", 2, 2.0)
    save("cpu", "old", 3, 4.0)
    user.write("results/cpu-damaged.json", "{")
    compared = user.json("compare", "cpu~1", "cpu")
    assert (compared["rows"][0]["ratio"], compared["packages"]) == (0.5, ["numpy old -> new"])
    said = user("compare", "cpu~2", "cpu", code=2).stderr
    assert "there is no cpu~2" in said
    assert "skipped: results/cpu-damaged.json" in said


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
    assert next(csv.DictReader(rows.splitlines()))["ratio"] == "1.5"


def test_a_newer_format_is_refused_by_name(user, save):
    save("cpu", "a", 1, 1.0, format=9)
    assert "has format 9" in user("compare", "results/cpu-a-1.json", "cpu", code=2).stderr
