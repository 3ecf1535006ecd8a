import json
import statistics

import pytest


@pytest.fixture
def save(user):
    """Writes a made-up result; these tests are about the arithmetic, the naming and the page."""

    def write(name, build, day, seconds, *, processes=(1.0,), jitters=(0.999, 1, 1.001), turn=None, row=(), **changes):
        size, precision = changes.pop("size", 64), changes.pop("precision", "fp32")
        samples = [seconds * process * jitter for process in processes for jitter in jitters]
        measurement = {"workload": "matmul", "precision": precision, "size": size, "device": "cpu"}
        measurement |= {"median_s": statistics.median(samples), "tflops": 1 / seconds, "samples_s": samples}
        measurement |= {"samples_per_process": [3] * len(processes), "relative_error": 0, "correct": True}
        if turn is not None:
            measurement["sampled_at"] = [10 * (n // 3) + 0.1 * (n % 3) + turn for n in range(len(samples))]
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
            "measurements": [measurement | dict(row)],
            "packages": {"numpy": build},
        }
        user.write(f"results/{name}-{build}-{day}.json", json.dumps(result | changes))

    return write
