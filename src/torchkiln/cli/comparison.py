"""A comparison as a table, as Markdown and as CSV."""

import csv
import re
import sys

from torchkiln.cli.terminal import show, show_table
from torchkiln.results.compare import Comparison, Side
from torchkiln.text import brief


def _table(comparison: Comparison) -> None:
    show_table(_header(comparison), _rows(comparison))
    for line in _remarks(comparison):
        show(line)


def _markdown(comparison: Comparison) -> None:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|~&])", r"\\\1", " ".join(text.split()))

    header = _header(comparison)
    for row in (header, ["---"] * len(header), *_rows(comparison)):
        show(f"| {' | '.join(map(escaped, row))} |")
    for line in _remarks(comparison):
        show(f"\n{escaped(line)}")


def _csv(comparison: Comparison) -> None:
    fields = ("size", "median_s", "tflops")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["workload", "precision", *(f"{side}_{field}" for side in "ab" for field in fields), "ratio"])
    for row in comparison.rows:
        # A spreadsheet would run text that starts like a formula.
        names = [re.sub(r"^(?=[=+\-@\t\r])", "'", text) for text in (row.workload, row.precision)]
        writer.writerow([*names, *(getattr(side, f, "") for side in (row.a, row.b) for f in fields), row.ratio])


def _header(comparison: Comparison) -> list[str]:
    return ["", f"A: {comparison.a}", f"B: {comparison.b}", "time B/A"]


def _rows(comparison: Comparison) -> list[list[str]]:
    timings = [
        [
            f"{row.workload} {row.precision}",
            _cell(row.a),
            _cell(row.b),
            f"{row.ratio:.2f}" if row.ratio else "-",
        ]
        for row in comparison.rows
    ]
    return timings + [[name, *values, ""] for name, values in comparison.setup.items()]


def _cell(side: Side | None) -> str:
    if not side:
        return "not run"
    return f"{side.median_s * 1e3:.2f} ms, {side.tflops:.3f} TFLOP/s (n={side.size}){'' if side.correct else ', WRONG'}"


def _remarks(comparison: Comparison) -> list[str]:
    packages = [f"packages from A to B: {brief(list(comparison.packages), 10)}"] if comparison.packages else []
    return [f"note: {caution}" for caution in comparison.cautions] + packages


FORMATS = {"table": _table, "markdown": _markdown, "csv": _csv}
