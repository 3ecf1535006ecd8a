"""How flavors, locks, manifests and results are shown."""

from collections.abc import Sequence
from typing import Any

from rich import filesize

from torchkiln.catalog.flavors import Flavor
from torchkiln.cli.terminal import show, show_fields, show_table
from torchkiln.image.manifest import Manifest
from torchkiln.lock.store import has_lock
from torchkiln.project.model import Project
from torchkiln.results.model import Finding, Measurement, Result


def flavor_facts(project: Project, flavor: Flavor) -> dict[str, Any]:
    series, variant = flavor.series, flavor.variants[0]
    on_pypi = [each for each in series if each.pypi in flavor.variants]
    return {
        "name": flavor.name,
        "vendor": flavor.vendor,
        "variants": [each.name for each in flavor.variants],
        "torch": [str(series[0].releases[0]), str(series[-1].last)],
        "pypi": [str(on_pypi[0].releases[0]), str(on_pypi[-1].last)] if on_pypi else None,
        "python": [series[0].pythons[0], series[-1].pythons[-1]],
        "oldest_driver": variant.oldest_driver,
        "gpus": variant.architectures(series[-1].last),
        "locked": has_lock(project.settings.envs_dir / flavor.platform.suffixed(flavor.name)),
    }


def show_flavors(rows: Sequence[dict[str, Any]], site: str, best: Sequence[str]) -> None:
    def span(ends: Sequence[str] | None) -> str:
        return f"{ends[0]}-{ends[-1]}" if ends else ""

    header = [
        "flavor",
        "torch",
        "on PyPI",
        "Python",
        "driver",
        "GPUs",
        "locked",
        *(["fits"] if "fits" in rows[0] else []),
    ]
    table = []
    for row in rows:
        ranges = [
            span(row["torch"]),
            span(row["pypi"]),
            span(row["python"]),
            row["oldest_driver"] or "",
            span(row["gpus"]),
        ]
        cells = [row["name"], *ranges, "yes" if row["locked"] else "", "yes" if row.get("fits") else "no"]
        table.append(cells[: len(header)])
    show_table(header, table)
    show("driver: the oldest NVIDIA driver that runs it. GPUs: those that its newest torch is compiled for.")
    for objection in filter(None, (row.get("objection") for row in rows)):
        show(objection)
    if best:
        show(f"For {site}: torchkiln build --flavor {best[0]}")


def show_manifest(label: str, size: int, manifest: Manifest, *, packages: bool) -> None:
    show(f"{label} ({', '.join(filter(None, (filesize.decimal(size), manifest.compress)))})")
    show_fields(
        [
            ("build", f"{manifest.name} {manifest.id}, by torchkiln {manifest.torchkiln}"),
            ("flavor", f"{manifest.variant} from {manifest.source}"),
            ("torch", str(manifest.torch)),
            ("python", manifest.python),
            ("base", manifest.base or ("none" if manifest.kind == "env" else "built in")),
            ("compiler", "g++" if manifest.compiler else "none of its own"),
            *([("project", str(manifest.project))] if manifest.project else []),
            ("packages", str(len(manifest.packages)) + ("" if packages else "; --packages lists them")),
        ]
    )
    if packages:
        show("\n".join(f"{name} {version}" for name, version in manifest.packages.items()))


def show_gpu_code(manifest: Manifest) -> None:
    code = {name: manifest.gpu_code.get(name, ("none",)) for name in (*manifest.compiled_here, *manifest.gpu_code)}
    for name, architectures in sorted(code.items()):
        shown = " ".join(f"{each} (PTX)" if each.startswith("compute") else each for each in architectures)
        show(f"{name:<28} {'built here' if name in manifest.compiled_here else 'prebuilt':<10}  {shown}")
    if not code:
        show("No package holds GPU code.")


def finding_text(finding: Finding) -> str:
    return f"{finding.level}: {finding.message} [{finding.id}]" + (f"\n  fix: {finding.fix}" if finding.fix else "")


def timing_lines(result: Result) -> list[str]:
    titles = {device.id: f"{device.id}: {device.name}" for device in result.devices}
    titles["cpu"] = f"CPU timings: {result.hardware}, {result.threads} threads"
    lines = []
    for device in dict.fromkeys(each.device for each in result.measurements):
        lines.append(titles.get(device, device))
        lines += [_timing_line(each) for each in result.measurements if each.device == device]
    return lines + [f"warning: {text}" for text in result.warnings]


def _timing_line(each: Measurement) -> str:
    line = f"  {each.workload:<15}{each.extent:>11} {each.precision:<4}{each.median_s * 1e3:10.2f} ms"
    if each.rate:
        line += f"{each.rate[0]:9.3f} {each.rate[1]:<7}  {'correct' if each.correct else 'WRONG'}"
    if each.bus_gb_per_s:
        line += f", bus bandwidth {each.bus_gb_per_s:.3f} GB/s ({each.transport})"
    return line + (f", {each.share_of_peak:.0%} of peak" if each.share_of_peak else "")


def show_timings(result: Result) -> None:
    if result.no_gpu:
        show(f"No GPU is in sight ({result.no_gpu}): these are CPU timings.")
    name = f"{result.build.name}: " if result.build else ""
    show(f"{name}torch {result.torch}, Python {result.python}, on {result.host.name}")
    show("\n".join(timing_lines(result)))
