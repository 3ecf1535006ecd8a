"""Setting one result beside another."""

from torchkiln.lock.model import changes
from torchkiln.records import Model, Record
from torchkiln.results.model import Measurement, Result


class Side(Model):
    size: int
    median_s: float
    tflops: float
    correct: bool


class Row(Model):
    workload: str
    precision: str
    a: Side | None
    b: Side | None
    ratio: float | None
    """B's time over A's; None unless both did the same work and got it right."""


class Comparison(Record):
    a: str
    b: str
    rows: tuple[Row, ...]
    setup: dict[str, tuple[str, str]]
    packages: tuple[str, ...]
    cautions: tuple[str, ...]


def compare_results(a: Result, b: Result, label_a: str, label_b: str) -> Comparison:
    left, right = _by_workload(a), _by_workload(b)
    rows = []
    for key in left | right:
        one, other = left.get(key), right.get(key)
        alike = one and other and one.size == other.size and one.correct and other.correct
        ratio = other.median_s / one.median_s if alike and one and other else None
        rows.append(Row(workload=key[0], precision=key[1], a=one, b=other, ratio=ratio))
    setups = _setup(a), _setup(b)
    cautions = [
        f"{label} is a GPU build that saw no GPU: its timings are CPU timings"
        for label, result in {label_a: a, label_b: b}.items()
        if result.no_gpu
    ]
    if [device.name for device in a.devices[:1]] != [device.name for device in b.devices[:1]]:
        cautions.append("the hardware differs")
    elif a.threads != b.threads:
        cautions.append("the number of threads differs")
    if any(row.ratio is None for row in rows):
        cautions.append("there is no ratio where the sizes differ or a result was wrong")
    return Comparison(
        a=label_a,
        b=label_b,
        rows=tuple(rows),
        setup={key: (value, setups[1][key]) for key, value in setups[0].items()},
        packages=tuple(changes(a.packages, b.packages)),
        cautions=tuple(cautions),
    )


def _by_workload(result: Result) -> dict[tuple[str, str], Side]:
    """Of several devices, the first stands for the result."""
    sides: dict[tuple[str, str], Side] = {}
    for each in result.measurements:
        sides.setdefault((each.workload, each.precision), _side(each))
    return sides


def _side(each: Measurement) -> Side:
    return Side(size=each.size, median_s=each.median_s, tflops=each.tflops, correct=each.correct)


def _setup(result: Result) -> dict[str, str]:
    return {
        "build": f"{result.build.variant} {result.build.id}" if result.build else "not torchkiln's",
        "torch": str(result.torch),
        "python": result.python,
        "device": result.hardware,
        "threads": str(result.threads),
        "host": result.host.name,
    }
