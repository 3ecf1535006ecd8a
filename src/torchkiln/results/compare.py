"""Judging one result against another."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torchkiln.image.store import store_path
from torchkiln.lock.model import changes
from torchkiln.results.drift import allowing_for_cores, earlier_spread, machine_ratio
from torchkiln.results.intervals import (
    CONFIDENCE,
    Verdict,
    estimate,
    is_steady,
    ratio,
    side_by_side,
    verdict,
    was_disturbed,
)
from torchkiln.results.matching import matched_ratio
from torchkiln.results.model import Measurement, Result
from torchkiln.system.records import Model, Record


class Side(Model):
    size: int
    quiet_s: float
    """This is the time when undisturbed, which is what is compared."""
    median_s: float
    tflops: float | None
    gb_per_s: float | None
    processes: int
    correct: bool


class Row(Model):
    workload: str
    precision: str
    a: Side | None
    b: Side | None
    ratio: float | None = None
    """This is B's time over A's, or None unless both did the same work and got it right."""
    machine: float | None = None
    """This is the same ratio for the machine itself. Where it is not near 1, a workload's `ratio` is corrected."""
    interval: tuple[float, float] | None = None
    verdict: Verdict | None = None

    @property
    def title(self) -> str:
        return f"{self.workload} {self.precision}".strip()


class Comparison(Record):
    a: str
    b: str
    confidence: float = CONFIDENCE
    rows: tuple[Row, ...]
    setup: dict[str, tuple[str, str]]
    packages: tuple[str, ...]
    cautions: tuple[str, ...]

    def surely_slower(self, percent: float) -> list[Row]:
        return [row for row in self.rows if row.interval and row.interval[0] > 1 + percent / 100]


def compare_results(a: Result, b: Result, label_a: str, label_b: str, history: Sequence[Result] = ()) -> Comparison:
    left, right = a.by_workload, b.by_workload
    rows = [_row(a, b, title, history) for title in left | right]
    setups = _setup(a), _setup(b)
    return Comparison(
        a=label_a,
        b=label_b,
        rows=tuple(rows),
        setup={key: (value, setups[1][key]) for key, value in setups[0].items()},
        packages=tuple(changes(a.packages, b.packages)),
        cautions=(*_about_each({label_a: a, label_b: b}), *_about_both(a, b, rows)),
    )


def _row(old: Result, new: Result, title: str, history: Sequence[Result]) -> Row:
    a, b = old.by_workload.get(title), new.by_workload.get(title)
    either = a or b
    assert either
    row = Row(workload=either.workload, precision=either.precision, a=_side(a), b=_side(b))
    if not (a and b and a.size == b.size and a.correct and b.correct):
        return row
    if a.workload == "all_reduce" and a.device != b.device:  # which holds the number of ranks
        return row
    # The reference runs on the CPU, so for a GPU only earlier runs tell how the machine varies.
    on_cpu = {a.device, b.device} <= {"cpu", "host"} and not side_by_side(a, b)
    machine = machine_ratio(old, new) if on_cpu else None
    matched = matched_ratio(a, b) if machine else None
    value, interval = matched or ratio(a, b, machine, 0 if machine else earlier_spread(old, new, title, history))
    interval = allowing_for_cores(interval, a, b) if interval and machine else interval
    return row.model_copy(
        update={"ratio": value, "machine": machine, "interval": interval, "verdict": verdict(interval)}
    )


def _side(each: Measurement | None) -> Side | None:
    if not each:
        return None
    return Side(
        quiet_s=estimate(each).seconds,
        processes=len(each.by_process),
        **each.model_dump(include=set(Side.model_fields)),
    )


def _about_each(results: dict[str, Result]) -> Iterator[str]:
    for label, result in results.items():
        if result.no_gpu:
            yield f"{label} is a GPU build that saw no GPU: its timings are CPU timings"
        if all(len(each.by_process) == 1 for each in result.measurements):
            yield f"{label} was timed in one process, so its intervals are wide; `torchkiln bench` narrows them"
        yield from (f"{label}: {warning}" for warning in result.warnings)


def _about_both(a: Result, b: Result, rows: list[Row]) -> Iterator[str]:
    if a.hardware != b.hardware:
        yield "the hardware differs"
    if a.threads != b.threads:
        yield "the number of threads differs"
    pairs = {title: (each, b.by_workload[title]) for title, each in a.by_workload.items() if title in b.by_workload}
    changed = [each for row in rows if row.verdict in ("faster", "slower") for each in pairs[row.title]]
    if any(side_by_side(*pair) for pair in pairs.values()):
        yield "they took turns, so the ratios are of samples that were taken side by side"
    else:
        machine = next((row.machine for row in rows if row.machine and not is_steady(row.machine)), None)
        turns = f"`torchkiln bench --image {_image(a)},{_image(b)}` lets them take turns, which cancels that"
        if machine:
            yield f"the machine itself took {machine:.2f} times as long during B, so ratios are corrected; {turns}"
        elif any(map(was_disturbed, changed)):
            yield f"the machine was busy, and may have changed between the runs; {turns}"
        elif any(row.verdict == "inconclusive" and row.precision for row in rows):
            yield f"separate runs cannot tell so small a change from the machine's drift; {turns}"
    if any(row.ratio is None for row in rows):
        yield "there is no ratio where the sizes or precisions differ, or a result was wrong"


def _image(result: Result) -> str:
    """Name the kept build, since the short name may have moved on to a later one."""
    build = result.build
    return str(store_path(Path("out"), build.name, build.kind, build.id)) if build else "IMAGE"


def _setup(result: Result) -> dict[str, str]:
    return {
        "build": result.build.id if result.build else "not torchkiln's",
        "flavor": result.build.variant if result.build else "-",
        "torch": str(result.torch),
        "python": result.python,
        "device": result.hardware,
        "driver": result.driver or "-",
        "threads": str(result.threads),
        "settings": ", ".join(dict.fromkeys(each.setting for each in result.measurements if each.setting)) or "-",
        "host": result.host.name,
    }
