"""Provokes the doctor's findings on a real NVIDIA GPU that nothing else uses, and keeps what it says.

    python tests/gpu/provoke.py FILE

It needs a Python with torch, and CUDA_HOME must name a CUDA toolkit.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from record import BENCH, load_bench

HOLD = """
import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - (int(sys.argv[1]) << 20), dtype=torch.uint8, device="cuda")
print(flush=True)
sys.stdin.read()
"""


@contextmanager
def memory_taken(free_mib):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, str(free_mib)], **pipes) as holder:
        holder.stdout.readline()
        yield


def ask(*arguments, **variables):
    done = subprocess.run(
        [sys.executable, BENCH, *arguments, "--json"], env=os.environ | variables, capture_output=True
    )
    said = json.loads(done.stdout or "{}")
    said.get("facts", {}).get("environment", {}).get("packages", {}).clear()  # `./run gpu` keeps that long list
    return {"code": done.returncode, **said}


def main(file):
    runs = {
        "empty_mask": ask("doctor", CUDA_VISIBLE_DEVICES=""),
        "mask_beyond_the_node": ask("doctor", CUDA_VISIBLE_DEVICES="99"),
        "unknown_uuid": ask("doctor", CUDA_VISIBLE_DEVICES="GPU-00000000"),
        "missing_device": ask("doctor", "--device=cuda:99"),
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "libcuda.so.1").symlink_to(Path(os.environ["CUDA_HOME"], "lib64/stubs/libcuda.so"))
        runs["stub_driver"] = ask("doctor", LD_LIBRARY_PATH=folder)
    with memory_taken(free_mib=16):
        runs["no_memory"] = ask("doctor")
    with memory_taken(free_mib=1200):
        runs["little_memory"] = ask("--quick", "--output=")
    Path(file).write_text(json.dumps(load_bench("report").anonymous(runs, set()), indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
