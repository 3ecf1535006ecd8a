"""One self-contained HTML page of all results."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from torchkiln.errors import InputError
from torchkiln.project import Project
from torchkiln.results import charts, history
from torchkiln.results.intervals import CONFIDENCE, estimate
from torchkiln.results.model import Measurement, Result
from torchkiln.results.store import output_folder

_SIGNATURE = b'<meta name="generator" content="torchkiln">'
# One for each series that is drawn; readers with any common kind of colour blindness can tell the first eight apart.
_COLOURS = "#0072b2 #e69f00 #009e73 #cc79a7 #56b4e9 #d55e00 #7f7f7f #bcbd22 #332288 #882255 #117733 #aa4499".split()  # noqa: SIM905


@dataclass(frozen=True)
class _Chart:
    title: str
    svg: str


def report_path(project: Project, output: str) -> Path:
    folder = output_folder(project, output)
    if not folder:
        return project.root / output
    path = folder / "report.html"
    if path.exists() and _SIGNATURE not in path.read_bytes():
        raise InputError(f"{project.label(path)} is in the way, and torchkiln did not write it", "give --output FILE")
    return path


def render_report(results: Sequence[Result], skipped: Sequence[str]) -> str:
    series = history.arrange(results)
    colours = dict(zip(range(len(series)), _COLOURS, strict=False))
    # Unlike sizes never share a chart.
    workloads: dict[tuple[str, str], dict[int, list[charts.Point]]] = {}
    for number, colour in colours.items():
        for result in series[number].builds:
            for each in filter(lambda each: each.correct, result.by_workload.values()):
                title, unit = f"{each.title}, {each.extent}".strip(", "), each.rate[1] if each.rate else "seconds"
                point = _point(series[number].name, colour, result, each)
                workloads.setdefault((title, unit), {}).setdefault(number, []).append(point)
    throughput, histories = [], []
    for (title, unit), lines in workloads.items():
        if latest := [line[-1] for n, line in lines.items() if line[-1].when == series[n].latest.created]:
            throughput.append(_Chart(title, charts.bars(sorted(latest, key=lambda point: point.label), unit)))
        if any(len(line) > 1 for line in lines.values()):
            histories.append(_Chart(title, charts.lines(list(lines.values()), unit)))
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return templates.get_template("report.html").render(
        results=results,
        series=series,
        colours=colours,
        throughput=throughput,
        histories=histories,
        package_changes=history.package_changes(results),
        skipped=skipped,
        confidence=f"{CONFIDENCE:.0%}",
        build_of=history.build_of,
    )


def _point(label: str, colour: str, result: Result, each: Measurement) -> charts.Point:
    quiet = estimate(each)
    times = (quiet.seconds, *quiet.interval)
    value, *ends = (abs(each.rate[0]) * each.median_s / time for time in times) if each.rate else times
    return charts.Point(label, colour, result.created, value, min(ends), max(ends))
