"""What watching costs a training loop, as a ratio to the same loop unwatched. Give it a project with an image:

    python -m tests.perf.watch_cost FOLDER [IMAGE]

Two copies of the loop run at once in real job scripts, of which one is watched. They take brief turns on one core,
which they share with the watcher, so that a busy machine slows both alike.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from statistics import mean, quantiles

from tests.support.slurm import with_pretend_slurm
from tests.support.user import User

LOOP = """
import json, os, sys, time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU()) for _ in range(6)))
optimizer, data = torch.optim.Adam(model.parameters()), torch.utils.data.DataLoader(torch.randn(1600, 64), 32)

def of_the_watcher():
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            if os.environ.get("TORCHKILN_WATCH", "no such word").encode() in open(f"/proc/{pid}/cmdline", "rb").read():
                return int(open(f"/proc/{pid}/schedstat").read().split()[0]) / 1e9
        except OSError:
            pass
    return 0

for line in sys.stdin:
    wall, cpu, own = time.perf_counter(), time.process_time(), time.thread_time()
    for batch in data:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    now = time.perf_counter()
    times = {"wall": now - wall, "cpu": time.process_time() - cpu}
    if line.strip():
        times.update(at=now, probe=time.process_time() - time.thread_time(), watcher=of_the_watcher())
    print(json.dumps(times), flush=True)
"""
ROUNDS = 1200


def start(user, image, *options):
    job = user.json(
        "submit", "--no-check", *image, *options, "--", "sh", "-c", "exec python loop.py <turns-$SLURM_JOB_ID"
    )
    os.mkfifo(turns := user.folder / f"turns-{job['id']}")
    env = os.environ | user.env | {"SLURM_JOB_ID": job["id"]}
    child = subprocess.Popen(["bash", job["script"]], cwd=user.folder, env=env, stdout=subprocess.PIPE, text=True)
    pipe = turns.open("w")
    turns.unlink()
    return child, pipe


def turn(job, word=""):
    print(word, file=job[1], flush=True)
    return json.loads(job[0].stdout.readline())


def main(folder, image=""):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    user = with_pretend_slurm(User(Path(folder).resolve()))
    user.write("loop.py", LOOP)
    chosen = ["--image", image] if image else []
    watched, plain = start(user, chosen), start(user, chosen, "--no-watch")
    first, _ = turn(watched, "all"), turn(plain)
    rounds = []
    for n in range(ROUNDS):
        rounds.append((turn(watched), turn(plain)) if n % 2 else (turn(plain), turn(watched))[::-1])
    last = turn(watched, "all")
    for child, pipe in (watched, plain):
        pipe.close()
        child.communicate()
    for clock in ("wall", "cpu"):

        def ratio(pairs, clock=clock):
            return mean(pair[0][clock] for pair in pairs) / mean(pair[1][clock] for pair in pairs)

        low, *_, high = quantiles((ratio(random.choices(rounds, k=ROUNDS)) for _ in range(400)), n=40)
        print(f"{clock} time, watched over unwatched: {ratio(rounds):.4f} (95%: {low:.4f} to {high:.4f})")
    for part in ("probe", "watcher"):
        print(f"the {part} takes {(last[part] - first[part]) / (last['at'] - first['at']):.2%} of one core")


if __name__ == "__main__":
    main(*sys.argv[1:])
