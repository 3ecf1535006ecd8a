"""Runs the benchmark, the doctor, the self-test and `fit` on this machine, and keeps what they say as fixtures.

`./run gpu [FOLDER]` starts it with the first Python that has torch. It installs nothing and needs no network.
"""

import importlib.util
import json
import re
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
BENCH = HERE.parents[1] / "bench"
SECONDS_IN_ALL = 570
# A check that hangs must leave time for the others.
STEPS = {
    "report": ("doctor", "--selftest", "--timeout=120", "--report=/dev/stdout"),
    "result": ("--processes=2", "--timeout=120", "--output=", "--json"),
    "fit": ("fit", f"{HERE / 'record.py'}:step", "--memory=2G", "--json"),
}


def step(size):
    """Take one training step, for `fit`."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.ones(size, 1 << 22, device=device, requires_grad=True).sum().backward()


def load_bench(module):
    spec = importlib.util.spec_from_file_location("torchkiln_bench", BENCH / "__init__.py")
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"{spec.name}.{module}")


def main(folder=""):
    deadline, recorded, code = time.monotonic() + SECONDS_IN_ALL, {}, 0
    for name, arguments in STEPS.items():
        print(f"{name} ...", file=sys.stderr, flush=True)
        # Each step leaves the later ones a minute.
        seconds = deadline - time.monotonic() - 60 * (len(STEPS) - 1 - list(STEPS).index(name))
        try:
            done = subprocess.run(
                [sys.executable, BENCH, *arguments], stdout=subprocess.PIPE, text=True, timeout=seconds
            )
        except subprocess.TimeoutExpired:
            done = subprocess.CompletedProcess(arguments, 6, "")
        found = re.search(r"^\{$.*^\}$", done.stdout, re.MULTILINE | re.DOTALL)
        if found:
            recorded[name] = json.loads(found.group())
        code = code or done.returncode
    devices = recorded.get("report", {}).get("devices") or [{"name": "no device"}]
    title = "cpu" if devices[0].get("type") == "cpu" else devices[0]["name"]
    target = Path(folder or HERE / "recorded" / re.sub(r"\W+", "-", title.lower()))
    target.mkdir(parents=True, exist_ok=True)
    for name, content in recorded.items():
        text = json.dumps(load_bench("report").anonymous(content, set()), indent=2)
        load_bench("output").write(target / f"{name}.json", f"{text}\n")
    print(f"wrote {', '.join(recorded) or 'nothing'} to {target}")
    return code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
