"""The report's charts, as inline SVG."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import matplotlib
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_STYLE = {
    "svg.fonttype": "none",  # text stays text, and is escaped
    "text.parse_math": False,
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "torchkiln",
}
_WIDTH = 3.6
_LONGEST_LABEL = 42
_MOST_MARKED = 40


@dataclass(frozen=True)
class Point:
    label: str
    colour: str
    when: datetime
    value: float
    low: float
    high: float


def bars(points: Sequence[Point], unit: str) -> str:
    """Each name stands above its bar, where it has the chart's whole width."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _axes(height=0.6 + 0.42 * len(points), left=0.25)
        places = range(len(points))
        axes.barh(places, [p.value for p in points], 0.4, xerr=_errors(points), color=[p.colour for p in points])
        for place, point in zip(places, points, strict=True):
            axes.annotate(_short(point.label), (0, place - 0.2), (3, 1), textcoords="offset points", va="bottom")
            axes.text(point.high, place, f"  {point.value:.3g}", va="center")
        axes.set_yticks([])
        axes.set_ylim(len(points) - 0.6, -0.7)
        axes.set_xlim(0, 1.25 * max(point.high for point in points))
        axes.locator_params(axis="x", nbins=4)
        axes.set_xlabel(unit)
        return _svg(axes)


def lines(series: Sequence[Sequence[Point]], unit: str) -> str:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = _axes(height=2.1, left=0.7)
        for points in series:
            days, values = [dates.date2num(p.when) for p in points], [p.value for p in points]  # type: ignore[no-untyped-call]
            if len(points) <= _MOST_MARKED:
                axes.errorbar(days, values, _errors(points), color=points[0].colour, marker="o", markersize=4)
            else:
                low, high = [p.low for p in points], [p.high for p in points]
                axes.fill_between(days, low, high, color=points[0].colour, alpha=0.2, linewidth=0)
                axes.plot(days, values, color=points[0].colour, linewidth=1)
        locator = dates.AutoDateLocator(minticks=2, maxticks=5)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.set_ylabel(unit)
        return _svg(axes)


def _axes(height: float, left: float) -> Axes:
    """The margins are fixed, because an automatic layout draws each chart twice."""
    box = (left / _WIDTH, 0.5 / height, 0.94 - left / _WIDTH, 1 - 0.55 / height)
    return Figure(figsize=(_WIDTH, height)).add_axes(box)


def _errors(points: Sequence[Point]) -> list[list[float]]:
    return [[p.value - p.low for p in points], [p.high - p.value for p in points]]


def _short(label: str) -> str:
    label = re.sub(r"[^ -~]", "?", label)  # the font that measures it lacks most other characters
    half = _LONGEST_LABEL // 2  # names of one family mostly differ at their ends
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 3]}...{label[-half:]}"


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Inside HTML it needs neither the prologue nor the namespaces.
    return re.sub(r' xmlns(:xlink)?="[^"]*"', "", "<svg" + text.getvalue().partition("<svg")[2], count=2)
