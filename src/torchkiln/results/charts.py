"""The report's two kinds of chart, as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from xml.etree.ElementTree import Element, SubElement, tostring

_WIDTH, _BAR_ROW, _HISTORY_HEIGHT = 270, 30, 150
_LONGEST_LABEL = 44
_MOST_MARKED = 40


@dataclass(frozen=True)
class Point:
    label: str
    colour: str
    when: datetime
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class _Axis:
    """Maps the values from `low` to `high` onto the coordinates from `start` to `end`."""

    low: float
    high: float
    start: float
    end: float

    def at(self, value: float) -> float:
        return self.start + (self.end - self.start) * (value - self.low) / ((self.high - self.low) or 1)

    @property
    def ticks(self) -> list[float]:
        """Return at most five round values, from zero up."""
        power = 10 ** math.floor(math.log10((self.high or 1) / 4))
        step = next(power * factor for factor in (1, 2, 5, 10) if self.high / (power * factor) < 5)
        return [step * count for count in range(int(self.high / step) + 1)]


def bars(points: Sequence[Point], unit: str) -> str:
    """Draw one bar for each point, with its interval. Its name stands above it, where it has the whole width."""
    bottom = _BAR_ROW * len(points) + 6
    svg, x = _chart(bottom + 32), _Axis(0, 1.25 * max(point.high for point in points), 10, _WIDTH - 10)
    for row, point in enumerate(points):
        y = _BAR_ROW * row + 22
        _add(svg, "text", _short(point.label), x=x.start + 3, y=y - 9)
        _line(svg, [(x.start, y), (x.at(point.value), y)], point.colour, 12)
        _line(svg, [(x.at(point.low), y), (x.at(point.high), y)])
        _add(svg, "text", f"{point.value:.3g}", x=x.at(point.high) + 4, y=y + 4)
    _line(svg, [(x.start, 0), (x.start, bottom), (x.end, bottom)])
    for tick in x.ticks:
        _line(svg, [(x.at(tick), bottom), (x.at(tick), bottom + 3)])
        _add(svg, "text", f"{tick:.3g}", x=x.at(tick), y=bottom + 14, text_anchor="middle")
    _add(svg, "text", unit, x=_WIDTH / 2, y=bottom + 28, text_anchor="middle")
    return tostring(svg, "unicode")


def lines(series: Sequence[Sequence[Point]], unit: str) -> str:
    """Draw each series over time, in a band that shows its intervals."""
    every, bottom = [point for points in series for point in points], _HISTORY_HEIGHT - 20
    first, last = min(point.when for point in every), max(point.when for point in every)
    x = _Axis(first.timestamp(), last.timestamp(), 56, _WIDTH - 10)
    svg, y = _chart(_HISTORY_HEIGHT), _Axis(0, 1.1 * max(point.high for point in every), bottom, 18)
    for points in series:
        places, colour = [x.at(point.when.timestamp()) for point in points], points[0].colour
        low, middle, high = (
            [(place, y.at(getattr(point, edge))) for place, point in zip(places, points, strict=True)]
            for edge in ("low", "value", "high")
        )
        _add(svg, "polygon", points=_joined([*low, *reversed(high)]), fill=colour, opacity=0.2)
        _line(svg, middle, colour, 1.5)
        for across, up in middle if len(points) <= _MOST_MARKED else ():
            _add(svg, "circle", cx=across, cy=up, r=2.5, fill=colour)
    _line(svg, [(48, y.end), (48, bottom), (x.end, bottom)])
    for tick in y.ticks:
        _line(svg, [(45, y.at(tick)), (48, y.at(tick))])
        _add(svg, "text", f"{tick:.3g}", x=43, y=y.at(tick) + 4, text_anchor="end")
    _add(svg, "text", unit, x=48, y=11, text_anchor="middle")
    form = "%Y-%m-%d" if (last - first).days > 1 else "%b %d, %H:%M"
    _add(svg, "text", first.strftime(form), x=48, y=bottom + 14)
    _add(svg, "text", last.strftime(form), x=x.end, y=bottom + 14, text_anchor="end")
    return tostring(svg, "unicode")


def _chart(height: int) -> Element:
    return Element("svg", {"viewBox": f"0 0 {_WIDTH} {height}", "font-size": "10.5", "role": "img"})


def _add(svg: Element, tag: str, text: str = "", **attributes: str | float) -> None:
    written = {name: value if isinstance(value, str) else f"{value:.1f}" for name, value in attributes.items()}
    SubElement(svg, tag, {name.replace("_", "-"): value for name, value in written.items()}).text = text


def _line(svg: Element, corners: Sequence[tuple[float, float]], colour: str = "black", width: float = 1) -> None:
    _add(svg, "polyline", points=_joined(corners), fill="none", stroke=colour, stroke_width=width)


def _joined(corners: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)


def _short(label: str) -> str:
    half = _LONGEST_LABEL // 2  # names of one family mostly differ at their ends
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 3]}...{label[-half:]}"
