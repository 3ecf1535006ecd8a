"""The command lines of torchkiln-bench and torchkiln-doctor."""

from __future__ import annotations

import argparse
import json
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, Callable, NoReturn, Sequence

from . import all_reduce, benchmark, children, devices, findings, fit, output, probe, report, sampling, user_code
from .errors import BenchError, DeviceError, UsageError
from .selftest import runner as selftest

_CHILD_JOBS: dict[str, Callable[..., None]] = {
    "torch": probe.try_torch,
    "imports": probe.try_imports,
    "compile": probe.try_compile,
    "birth-time": probe.try_birth_time,
    "sample": sampling.sample,
    "step": sampling.sample_step,
    "all-reduce": all_reduce.one_rank,
    "fit": fit.search,
    "selftest-devices": selftest.find_devices,
    "selftest": selftest.run_one,
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str) -> None:
        super().__init__(prog=name, description=description, allow_abbrev=False)
        self.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N, rocm or mps")
        self.add_argument("--json", action="store_true", help="print JSON")
        self.add_argument(
            "--timeout", default="", help=f"seconds until a child process counts as hung ({children.TIME_LIMIT})"
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see {self.prog} --help")


def main(argv: Sequence[str]) -> int:
    try:
        if argv[:1] == ["child"]:
            return children.serve(_CHILD_JOBS[argv[1]], argv[2])
        command = {"doctor": _doctor, "fit": _fit, "selftest": _selftest}.get("".join(argv[:1]))
        return command(argv[1:]) if command else _bench(argv)
    except BenchError as error:
        kind = "DeviceError: " if isinstance(error, DeviceError) else ""
        print(f"error: {kind}{error}\nhint: {error.hint}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130


def _count(text: str, what: str, default: int) -> int:
    if not re.fullmatch(r"([1-9][0-9]{0,8})?", text):
        raise BenchError(f"{text!r} is not a number of {what}", "write a whole number above 0")
    return int(text or default)


def _gpu_ids(text: str, device: str) -> list[int]:
    kind, named = devices.parse_device(device)
    if not re.fullmatch(r"([0-9]+(, ?[0-9]+)*)?", text):
        raise BenchError(f"{text!r} is not a list of GPU ids", "write --gpu-ids 0,1")
    if text and (named or kind in ("cpu", "mps")):
        raise BenchError(f"--gpu-ids does not go with --device {device}", "give one of them")
    return list(dict.fromkeys(int(number) for number in re.findall("[0-9]+", text)))


def _bench(argv: Sequence[str]) -> int:
    parser = _Parser("torchkiln-bench", "Check and time a matmul, a backward pass and a training step.")
    parser.epilog = "The commands doctor, selftest and fit each have a --help of their own."
    parser.add_argument("--gpu-ids", default="", help="the GPUs to time, counted within the job: 0,1 (default: all)")
    parser.add_argument("--threads", default="", help="CPU threads (default: torch's, within the allocation)")
    parser.add_argument(
        "--processes", default="", help="fresh processes to sample in (default: 4 to 8, as time allows)"
    )
    parser.add_argument("--quick", action="store_true", help="sample in one process only")
    parser.add_argument("--ranks", default="", help="on the CPU, time an all-reduce between this many processes")
    parser.add_argument("--nodes", default="", help="under srun, time an all-reduce across this many nodes")
    parser.add_argument(
        "--take-turns", default="", metavar="FOLDER", help="alternate with others that name this folder"
    )
    parser.add_argument(
        "--step", action="append", default=[], metavar="MODULE:FUNCTION", help="also time this function of yours"
    )
    parser.add_argument("--output", help="a file or folder for the result (default: a project's results/)")
    options = parser.parse_args(argv)
    ids = _gpu_ids(options.gpu_ids, options.device)
    for target in options.step:
        user_code.check_name(target)
    result = benchmark.run(
        benchmark.Options(
            device="cuda" if ids and options.device == "auto" else options.device,
            gpu_ids=ids,
            threads=_count(options.threads, "threads", 0),
            processes=_count(options.processes, "processes", int(options.quick)),
            ranks=_count(options.ranks, "ranks", 1),
            turns=options.take_turns,
            time_limit=_count(options.timeout, "seconds", children.TIME_LIMIT),
            steps=list(dict.fromkeys(options.step)),
            nodes=_count(options.nodes, "nodes", 1),
        )
    )
    if not result:
        return 0
    print(json.dumps(result, indent=2) if options.json else output.result_text(result), flush=True)
    destination = output.default_folder() if options.output is None else options.output
    if destination:
        print(f"saved {output.save(result, destination)}", file=sys.stderr)
    wrong = [f"{each['workload']} on {each['device']}" for each in result["measurements"] if not each["correct"]]
    if wrong:
        raise DeviceError(f"wrong results from {', '.join(wrong)}", "do not train on this device; try another node")
    return 0


def _doctor(argv: Sequence[str]) -> int:
    parser = _Parser("torchkiln-doctor", "Say whether torch can use its device, and why not.")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile, which can take a minute")
    parser.add_argument("--selftest", action="store_true", help="also run the self-test, which takes a minute or two")
    parser.add_argument("--report", metavar="FILE", help="run the self-test, and write a file for a bug report")
    parser.add_argument("--need", action="append", default=[], help=argparse.SUPPRESS)  # the build's check gives these
    options = parser.parse_args(argv)
    devices.parse_device(options.device)
    seconds = _count(options.timeout, "seconds", children.TIME_LIMIT)
    facts = probe.gather(options.device, seconds, options.compile, options.need)
    found = findings.judge(facts)
    diagnosis: dict[str, Any] = {"format": 1, "findings": [asdict(finding) for finding in found], "facts": facts}
    if options.need:
        diagnosis["unmet_needs"] = list(findings.packages.unmet_needs(facts))
    if not options.json:
        print(output.findings_text(found), flush=True)
    if options.selftest or options.report:
        diagnosis["checks"] = _checks(options.device, seconds, as_json=options.json)
    if options.json:
        print(json.dumps(diagnosis, indent=2), flush=True)
    if options.report:
        output.write(Path(options.report), json.dumps(report.make(diagnosis), indent=2) + "\n")
    return DeviceError.exit_code if found[0].level == "error" else _exit_code(diagnosis.get("checks", []))


def _selftest(argv: Sequence[str]) -> int:
    parser = _Parser("torchkiln-bench selftest", "Try what training needs, and check each answer against the CPU's.")
    options = parser.parse_args(argv)
    devices.parse_device(options.device)
    checks = _checks(options.device, _count(options.timeout, "seconds", children.TIME_LIMIT), as_json=options.json)
    if options.json:
        print(json.dumps({"format": 1, "checks": checks}, indent=2))
    return _exit_code(checks)


def _checks(device: str, seconds: float, *, as_json: bool) -> list[dict[str, Any]]:
    """Run the self-test. Its lines are progress where stdout is for JSON."""

    def show(each: selftest.Outcome) -> None:
        remedy = f"\n  fix: {each.remedy}" if each.remedy else ""
        print(f"{each.status}: {each.reason} [{each.id}]{remedy}", file=sys.stderr if as_json else None, flush=True)

    return selftest.run(device, seconds, show)


def _exit_code(checks: Sequence[dict[str, Any]]) -> int:
    return DeviceError.exit_code if any(check["status"] == "failed" for check in checks) else 0


def _fit(argv: Sequence[str]) -> int:
    parser = _Parser("torchkiln-bench fit", "Find the largest size at which a step does not run out of memory.")
    parser.add_argument("target", help="module:function; it takes a size and does one step")
    parser.add_argument("--start", default="", help="the first size to try (1)")
    parser.add_argument("--max", default="", help="the largest size to try")
    parser.add_argument("--margin", default="10", help="percent to stay below the largest size")
    parser.add_argument("--memory", default="", help="use no more than this, as in 16G")
    options = parser.parse_args(argv)
    devices.parse_device(options.device)
    if not re.fullmatch(r"[0-9]{1,2}(\.[0-9]+)?", options.margin):
        raise BenchError(f"{options.margin!r} is not a margin", "give a percentage, as in --margin 10")
    memory = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([MG])B?", options.memory.upper() or "0M")
    if not memory:
        raise BenchError(f"{options.memory!r} is not an amount of memory", "write it as 16G or 500M")
    sizes = _count(options.start, "items", 1), _count(options.max, "items", 1 << 24)
    limit = int(float(memory.group(1)) * (1 << 30 if memory.group(2) == "G" else 1 << 20))
    found = fit.run(options.target, options.device, *sizes, float(options.margin), limit)
    print(json.dumps(found, indent=2) if options.json else output.fit_text(found))
    return 0
