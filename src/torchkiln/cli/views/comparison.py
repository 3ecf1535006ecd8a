"""A comparison as a table, as Markdown, as CSV and as JSON."""

import csv
import re
import sys

from torchkiln.cli.terminal import show, show_json, show_table
from torchkiln.results.compare import Comparison, Side
from torchkiln.system.text import brief


def _table(comparison: Comparison) -> None:
    for header, rows in _tables(comparison):
        show_table(header, rows)
        show("")
    for line in _remarks(comparison):
        show(line)


def _markdown(comparison: Comparison) -> None:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|~&])", r"\\\1", " ".join(text.split()))

    for header, rows in _tables(comparison):
        for row in (header, ["---"] * len(header), *rows):
            show(f"| {' | '.join(map(escaped, row))} |")
        show("")
    for line in _remarks(comparison):
        show(f"- {escaped(line)}")


def _csv(comparison: Comparison) -> None:
    fields = ("size", "quiet_s", "median_s", "tflops")
    sides = [f"{side}_{field}" for side in "ab" for field in fields]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["workload", "precision", *sides, "ratio", "low", "high", "verdict", "cautions"])
    for row in comparison.rows:
        numbers = [*(getattr(side, f, "") for side in (row.a, row.b) for f in fields), row.ratio]
        cells = [row.workload, row.precision, *numbers, *(row.interval or ("", "")), row.verdict]
        writer.writerow(map(_inert, [*cells, "; ".join(comparison.cautions)]))


def _json(comparison: Comparison) -> None:
    show_json(comparison.model_dump(mode="json"))


def _inert(cell: object) -> object:
    """Return a cell that a spreadsheet will not run as a formula."""
    return re.sub(r"^(?=\s*[=+\-@]|[\t\r])", "'", cell) if isinstance(cell, str) else cell


def _tables(comparison: Comparison) -> list[tuple[list[str], list[list[str]]]]:
    sides = [f"A: {comparison.a}", f"B: {comparison.b}"]
    timings = [
        [
            *(row.title, _cell(row.a, row.b), _cell(row.b, row.a)),
            f"{row.ratio:.2f}" if row.ratio else "-",
            "{:.2f}-{:.2f}".format(*row.interval) if row.interval else "-",
            row.verdict or "not comparable",
        ]
        for row in comparison.rows
    ]
    differences = [[name, a, b] for name, (a, b) in comparison.setup.items() if a != b]
    tables = [(["workload", *sides, "time B/A", f"{comparison.confidence:.0%} interval", "B is"], timings)]
    return [*tables, (["what differs", *sides], differences)] if differences else tables


def _cell(side: Side | None, other: Side | None) -> str:
    if not side:
        return "not run"
    speed, unit = side.tflops or side.gb_per_s, "TFLOP/s" if side.tflops else "GB/s"
    rate = f", {speed * side.median_s / side.quiet_s:.3f} {unit}" if speed else ""
    size = f" (n={side.size})" if other and other.size != side.size else ""
    return f"{side.quiet_s * 1e3:.2f} ms{rate}{size}{'' if side.correct else ', WRONG'}"


def _remarks(comparison: Comparison) -> list[str]:
    # The torch family leads, so that a long list does not cut it off.
    changed = sorted(comparison.packages, key=lambda change: "torch" not in change)
    packages = [f"packages from A to B: {brief(changed, 20)}"] if changed else []
    return packages + [f"note: {caution}" for caution in comparison.cautions]


FORMATS = {"table": _table, "markdown": _markdown, "csv": _csv, "json": _json}
