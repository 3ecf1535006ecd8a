"""Runs program.py in each of its ways on a real Slurm, and keeps the samples and logs in recorded/.

    python -m tests.watch.record FOLDER [NAME...]

It needs root, and takes about a quarter of an hour. FOLDER gets the cpu starter if it has no image yet.
"""

import json
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support import slurm
from tests.support.user import User

HERE = Path(__file__).parent
RECORDED = HERE / "recorded"
TWO_NODES, ONE_MINUTE = "--nodes=2 --distributed", "--time=1"
UNDER_TORCHRUN = "-- torchrun --nproc-per-node=2 --master-addr=127.0.0.1 --master-port=29517"
# Each run has the function of program.py that it calls, and its options for submit.
HEALTHY = {
    **{
        name: (name, "")
        for name in (
            *("slow_checkpoint", "long_start", "plain", "brief", "silent", "with_workers", "with_spawned_workers"),
            *("slow_first_batch", "reads_its_data_first", "evaluates", "one_long_call", "survives_an_error"),
            "spawns_ranks",
        )
    },
    **{name: (name, TWO_NODES) for name in ("distributed", "one_rank_evaluates", "one_rank_saves")},
    "one_rank_starts_late": ("one_rank_starts_late", TWO_NODES),
    "out_of_time": ("prints_and_waits", ONE_MINUTE),
    "ranks_out_of_time": ("ranks_keep_meeting", f"{TWO_NODES} {ONE_MINUTE}"),
    "with_no_snapshot": ("plain", "--no-snapshot --stop-if-idle=0.2"),
}
FAULTY = {
    **{name: (name, "") for name in ("slow_loader", "slow_workers", "segfaults", "worker_raises", "cannot_allocate")},
    "many_small_files": ("many_small_files", ""),
    "hangs": ("hangs", ONE_MINUTE),
    "hangs_with_the_gil": ("hangs_with_the_gil", "--stop-if-idle=20s"),
    "hang_across_nodes": ("one_rank_hangs", f"{TWO_NODES} --time=2"),
    "hang_under_torchrun": ("one_rank_hangs", f"--stop-if-idle=20s {UNDER_TORCHRUN}"),
    **{name: (name, TWO_NODES) for name in ("collective_times_out", "one_rank_raises", "one_rank_segfaults")},
    "outgrows_its_job": ("outgrows_its_job", "--mem=1G"),
    "fills_shared_memory": ("fills_shared_memory", "--bind={small}:/dev/shm"),
    "asks_for_too_much": ("plain", "--mem=12G --cpus=8 --time=60"),
}


def run(user, name, small):
    function, words = (HEALTHY | FAULTY)[name]
    options, _, launcher = words.format(small=small).partition("-- ")
    usual = [word for word in ("--mem=3G", "--cpus=4", "--time=10") if word.partition("=")[0] not in options]
    number = slurm.submitted(
        user,
        *usual,
        *options.split(),
        f"--job-name={name}",
        "--",
        *(launcher or "python").split(),
        "program.py",
        function,
    )
    meanwhile = set()
    while (told := user.json("explain", number))["state"] in ("PENDING", "RUNNING"):
        meanwhile |= {finding["id"] for finding in told["findings"]}
        time.sleep(8)
    slurm.await_end(user, number)
    end = user.json("explain", number)
    samples = user.folder / f"logs/.jobs/{name}-{number}/watch"
    files = {path.name: path.read_text() for path in (*samples.glob("*.json"), *samples.glob("stopped"))}
    kept = {
        "state": end["state"],
        "code": end["exit_code"],
        "found_while_running": sorted(meanwhile),
        "log": user("logs", number).stdout.splitlines(),
        "samples": {name: re.sub(r"(\d\.\d\d)\d+(?![\de])", r"\1", text) for name, text in files.items()},
    }
    text = json.dumps(kept, indent=0).replace(str(user.folder), "/project")
    text = re.sub(rf"(?<=: ){re.escape(socket.gethostname())}\b", "node", text)
    (RECORDED / f"{name}.json").write_text(f"{text}\n")
    print(name, sorted(meanwhile), user("explain", number).stdout, sep="\n", flush=True)


def main(folder, *names):
    # With no control groups, this is how Slurm holds a job to its memory.
    slurm.CONFIGURATION += "JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherParams=OverMemoryKill\n"
    slurm.CONFIGURATION += "JobAcctGatherFrequency=2\n"
    RECORDED.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as work, slurm.running_slurm(Path(work)) as conf:
        user = User(Path(folder).resolve(), SLURM_CONF=conf, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS=1)
        if not (user.folder / "out/cpu.sif").exists():
            user("build", "--flavor", "cpu", "--no-check")
        shutil.copy(HERE / "program.py", user.folder)
        (small := Path(work, "small")).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "small", small], check=True)
        try:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda name: run(user, name, small), names or HEALTHY | FAULTY))
        finally:
            subprocess.run(["umount", "--lazy", small], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
