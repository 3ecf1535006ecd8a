"""The command lines of torchkiln-bench and torchkiln-doctor."""

from __future__ import annotations

import argparse
import json
import re
import sys
from dataclasses import asdict
from typing import NoReturn, Sequence

from . import benchmark, devices, findings, output, probe
from .errors import BenchError, DeviceError, UsageError

_REPEATS, _QUICK_REPEATS = 21, 7


class _Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str) -> None:
        super().__init__(prog=name, description=description, allow_abbrev=False)
        self.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:N, rocm or mps")
        self.add_argument("--json", action="store_true", help="print JSON")

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, f"see {self.prog} --help")


def main(argv: Sequence[str]) -> int:
    try:
        if argv[:1] == ["probe"]:
            return probe.child_main(argv[1], argv[2:])
        return _doctor(argv[1:]) if argv[:1] == ["doctor"] else _bench(argv)
    except BenchError as error:
        kind = "DeviceError: " if isinstance(error, DeviceError) else ""
        print(f"error: {kind}{error}\nhint: {error.hint}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130


def _bench(argv: Sequence[str]) -> int:
    parser = _Parser("torchkiln-bench", "Check and time a matmul and a backward pass.")
    parser.add_argument("--gpu-ids", default="", help="the GPUs to time, counted within the job: 0,1")
    parser.add_argument("--threads", default="", help="CPU threads (default: torch's, within the allocation)")
    parser.add_argument("--quick", action="store_true", help="take fewer samples")
    parser.add_argument("--output", help="a file or folder for the result (default: a project's results/)")
    options = parser.parse_args(argv)
    devices.parse_device(options.device)
    if not re.fullmatch(r"([0-9]+(, ?[0-9]+)*)?", options.gpu_ids):
        raise BenchError(f"{options.gpu_ids!r} is not a list of GPU ids", "write --gpu-ids 0,1")
    if not re.fullmatch(r"([1-9][0-9]{0,3})?", options.threads):
        raise BenchError(f"{options.threads!r} is not a number of threads", "write --threads 4")
    ids = list(dict.fromkeys(int(number) for number in re.findall("[0-9]+", options.gpu_ids)))
    repeats = _QUICK_REPEATS if options.quick else _REPEATS

    result = benchmark.run(benchmark.import_torch(), options.device, ids, int(options.threads or 0), repeats)
    print(json.dumps(result, indent=2) if options.json else output.result_text(result), flush=True)
    destination = output.default_folder() if options.output is None else options.output
    if destination:
        print(f"saved {output.save(result, destination)}", file=sys.stderr)
    wrong = [f"{each['workload']} on {each['device']}" for each in result["measurements"] if not each["correct"]]
    if wrong:
        raise DeviceError(f"wrong results from {', '.join(wrong)}", "do not train on this device; try another node")
    return 0


def _doctor(argv: Sequence[str]) -> int:
    options = _Parser("torchkiln-doctor", "Say whether torch can use its device, and why not.").parse_args(argv)
    devices.parse_device(options.device)
    facts = probe.gather(options.device.strip().lower())
    found = findings.judge(facts)
    report = {"format": 1, "findings": [asdict(finding) for finding in found], "facts": facts}
    print(json.dumps(report, indent=2) if options.json else output.findings_text(found))
    return DeviceError.exit_code if found[0].level == "error" else 0
