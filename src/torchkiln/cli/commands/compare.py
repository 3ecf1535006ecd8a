"""The commands `compare` and `report`."""

import re
from dataclasses import replace

from torchkiln.cli.command import command
from torchkiln.cli.terminal import show_result
from torchkiln.project.model import Project
from torchkiln.project.request import one_of
from torchkiln.system.errors import InputError, Mismatch
from torchkiln.system.reporter import Reporter


@command(
    "a",
    "b",
    a="A result's path, a build's name, or NAME~1 for the build before it.",
    b="The same; it is judged against A.",
    fail_slower="Exit with 7 if B is surely slower than A by more than this many percent.",
    format="table, markdown, csv or json.",
)
def compare(project: Project, a: str, b: str, fail_slower: str = "", format: str = "table", json: bool = False) -> None:
    """Say for each workload whether B is faster or slower than A, and what differs between them.

    torchkiln compare cu121~1 cu121 --fail-slower 10
    """
    from torchkiln.cli.views import comparison
    from torchkiln.results.compare import compare_results
    from torchkiln.results.store import all_results, find_result

    present = comparison.FORMATS["json" if json else one_of("--format", format, tuple(comparison.FORMATS))]
    if not re.fullmatch(r"([0-9]+(\.[0-9]+)?%?)?", fail_slower):
        raise InputError(f"--fail-slower cannot be {fail_slower!r}", "give a percentage, as in --fail-slower 10")
    old, new = find_result(project, a), find_result(project, b)
    compared = compare_results(old, new, a, b, all_results(replace(project, reporter=Reporter()))[0])
    present(compared)
    if not fail_slower:
        return
    percent = float(fail_slower.rstrip("%"))
    if slower := compared.surely_slower(percent):
        rows = ", ".join(f"{row.title} ({row.ratio:.2f} times)" for row in slower)
        hint = "see what differs above; `torchkiln bench --image A,B` rules out a change in the machine"
        raise Mismatch(f"{b} is more than {percent:g}% slower than {a}: {rows}", hint)
    if old.correct and not new.correct:
        raise Mismatch(f"{b} gives wrong results, and {a} does not", "run `torchkiln doctor` on it")
    if (old.devices[0].type, new.devices[0].type) == ("cuda", "cpu"):
        raise Mismatch(f"{b} was timed on the CPU, and {a} on a GPU", "run `torchkiln doctor` on it, on a GPU node")
    if not any(row.interval for row in compared.rows if row.precision):
        hint = "time both alike, with `torchkiln bench --image A,B`, or leave out --fail-slower"
        raise Mismatch(f"{a} and {b} share no workload of the same size and precision, so none was judged", hint)


@command(output="Where to write it, instead of results/report.html.")
def report(project: Project, output: str = "", json: bool = False, dry_run: bool = False) -> None:
    """Write one HTML page of all results, which opens with what changed and what got slower.

    torchkiln report --output report.html
    """
    from torchkiln.results.report import render_report, report_path
    from torchkiln.results.store import all_results
    from torchkiln.system.files import write_atomic

    path = report_path(project, output)
    results, skipped = all_results(project)
    if not results:
        message = f"there is no result in {project.label(project.settings.results_dir)}"
        raise InputError(message, "make one: torchkiln bench --image cpu")
    if not dry_run:
        with project.reporter.stage("Drawing"):
            write_atomic(path, render_report(results, skipped))
    facts = {"path": project.label(path), "results": len(results), "skipped": skipped}
    show_result(json, facts, f"{'would write' if dry_run else 'wrote'} {facts['path']}, from {len(results)} result(s)")
