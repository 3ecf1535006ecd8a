"""Runs program.py in each of its ways under the supervisor and the watcher of a job, and keeps the samples and logs.

    python tests/gpu/watch.py FILE [NAME...]

It needs an NVIDIA GPU that nothing else uses, and a Python with torch. It needs no Slurm, image or network.
"""

import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCE = HERE.parents[1] / "src/torchkiln"
HEALTHY = ("large_model", "small_model", "recurrent_model")
FAULTY = ("stays_on_the_cpu", "slow_loader", "sleeps_between_steps", "too_large", "bad_index", "kernel_waits")
# This calls the functions of a job's library in the order in which a task does.
TASK = """
for library in runtime/start.sh runtime/record.sh cluster/watch.sh cluster/supervisor.sh; do . "$1/$library"; done
kiln_state=$PWD kiln_watcher=$PWD/watcher kiln_log=$PWD/job.log kiln_local_dir=$PWD kiln_gpu=nvidia kiln_gpus=1
kiln_watch=(on=1)
export CUDA_VISIBLE_DEVICES=0 SLURMD_NODENAME=n1 SLURM_CPUS_ON_NODE=4
kiln_describe_machine >machine
echo "job 1 starts"
kiln_watch_gpus
kiln_prepare_supervisor
"${kiln_supervisor[@]}" "${@:2}"
"""


def run(name, folder):
    shutil.copytree(SOURCE / "watch", folder / "watcher/_torchkiln_watch")
    shutil.copy(SOURCE / "watch/hook.py", folder / "watcher/sitecustomize.py")
    (folder / "watcher/__main__.py").write_text("from _torchkiln_watch.start import main\n\nmain()\n")
    shutil.copy(HERE / "program.py", folder)
    (folder / "signals").touch()
    with (folder / "job.log").open("w") as log:
        task = ["bash", "-c", TASK, "task", SOURCE, sys.executable, "program.py", name]
        code = subprocess.run(task, cwd=folder, stdout=log, stderr=log).returncode
    samples = {path.name: path.read_text() for path in folder.glob("watch/*.json")}
    kept = {
        "state": "FAILED" if code else "COMPLETED",
        "code": code,
        "machine": (folder / "machine").read_text().splitlines(),
        "log": (folder / "job.log").read_text().splitlines()[:60],
        "samples": {file: re.sub(r"(\d\.\d\d)\d+(?![\de])", r"\1", text) for file, text in samples.items()},
    }
    text = json.dumps(kept).replace(str(folder), "/project").replace(sys.prefix, "/environment")
    return json.loads(re.sub(rf"(?<=[ @]){re.escape(socket.gethostname())}\b", "node", text))


def main(file, *names):
    runs = {}
    for name in names or HEALTHY + FAULTY:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            runs[name] = run(name, Path(folder))
        print(name, "ended with", runs[name]["code"], flush=True)
        Path(file).write_text(json.dumps(runs, indent=0) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
