"""One self-contained HTML page of all results."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import jinja2

from torchkiln.project.model import Project
from torchkiln.results import charts, history
from torchkiln.results.intervals import CONFIDENCE, estimate
from torchkiln.results.model import Measurement, Result
from torchkiln.results.store import output_folder
from torchkiln.system.errors import InputError

_SIGNATURE = b'<meta name="generator" content="torchkiln">'
# Readers with any common kind of colour blindness can tell these apart, and more lines would not be legible.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_MOST_SERIES = 48


@dataclass(frozen=True)
class _Chart:
    title: str
    svg: str
    legend: Sequence[charts.Point] = ()


@dataclass(frozen=True)
class _Machine:
    hardware: str
    throughput: list[_Chart]
    histories: list[_Chart]


def report_path(project: Project, output: str) -> Path:
    folder = output_folder(project, output)
    if not folder:
        return project.cwd / output
    path = folder / "report.html"
    if path.exists() and _SIGNATURE not in path.read_bytes():
        raise InputError(f"{project.label(path)} is in the way, and torchkiln did not write it", "give --output FILE")
    return path


def render_report(results: Sequence[Result], skipped: Sequence[str]) -> str:
    series = history.arrange(results)
    by_hardware: dict[str, list[history.Series]] = {}
    for each in series[:_MOST_SERIES]:
        by_hardware.setdefault(each.hardware, []).append(each)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return templates.get_template("report.html").render(
        results=results,
        series=series,
        most_series=_MOST_SERIES,
        machines=[_draw(hardware, found) for hardware, found in by_hardware.items()],
        slowdowns=history.slowdowns(series),
        package_changes=history.package_changes(results),
        skipped=skipped,
        confidence=f"{CONFIDENCE:.0%}",
        build_of=history.build_of,
    )


def _draw(hardware: str, series: Sequence[history.Series]) -> _Machine:
    """Draw one machine's charts, with a chart of its own for each workload and size."""
    series = sorted(series, key=lambda each: each.name)
    workloads: dict[tuple[str, str], dict[int, list[charts.Point]]] = {}
    for number, one in enumerate(series):
        for result in one.builds:
            for each in filter(lambda each: each.correct, result.by_workload.values()):
                title, unit = f"{each.title}, {each.extent}".strip(", "), each.rate[1] if each.rate else "seconds"
                point = _point(one.name, _COLOURS[number % len(_COLOURS)], result, each)
                workloads.setdefault((title, unit), {}).setdefault(number, []).append(point)
    machine = _Machine(hardware, [], [])
    # The user's own workloads, which are named module:function, come first.
    for (title, unit), lines in sorted(workloads.items(), key=lambda item: ":" not in item[0][0]):
        if latest := [line[-1] for n, line in lines.items() if line[-1].when == series[n].latest.created]:
            machine.throughput.append(_Chart(title, charts.bars(latest, unit)))
        for _, group in groupby(lines, lambda number: number // len(_COLOURS)):
            if drawn := [lines[number] for number in group if len(lines[number]) > 1]:
                machine.histories.append(_Chart(title, charts.lines(drawn, unit), [line[0] for line in drawn]))
    return machine


def _point(label: str, colour: str, result: Result, each: Measurement) -> charts.Point:
    quiet = estimate(each)
    times = (quiet.seconds, *quiet.interval)
    value, *ends = (abs(each.rate[0]) * each.median_s / time for time in times) if each.rate else times
    return charts.Point(label, colour, result.created, value, min(ends), max(ends))
