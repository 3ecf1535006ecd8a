"""How fast `pack` writes, beside mksquashfs, and how fast a DataLoader reads a pack, beside the plain folder.

    python -m tests.perf.pack_speed FOLDER [pack] [million] [read] [nodes]

FOLDER is a project with a cpu image, and gets 15 GB of data. `nodes` starts a Slurm, and so needs root.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from tests.support import slurm
from tests.support.user import TORCHKILN, User

IMAGES, ROUNDS = 200_000, 3
DRAW = """
import io, os, sys, numpy as np
from PIL import Image
name, side, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
noise, pictures = np.random.default_rng(0), []
for _ in range(500):
    small = Image.fromarray(noise.integers(0, 256, (side // 4, side // 4, 3), np.uint8))
    small.resize((side, side), Image.BICUBIC).save(out := io.BytesIO(), "JPEG", quality=85)
    pictures.append(out.getvalue())
for n in range(count):
    os.makedirs(folder := f"{name}/{n % 200:03}", exist_ok=True)
    with open(f"{folder}/{n:07}.jpg", "wb") as file:
        file.write(pictures[n // 200 % 500] + n.to_bytes(4, "big"))  # so that no two are the same
"""
TRAIN = """
import json, os, sys, time, torch, torch.distributed as dist
from torchvision import datasets, transforms as T
torch.set_num_threads(1)
torch.manual_seed(0)
steps = T.Compose([T.RandomResizedCrop(int(sys.argv[2])), T.RandomHorizontalFlip(), T.ToTensor()])
data, ranks = datasets.ImageFolder(sys.argv[1], steps), "RANK" in os.environ
model = torch.nn.Sequential(torch.nn.AvgPool2d(int(sys.argv[2]) // 4), torch.nn.Flatten(), torch.nn.Linear(48, 200))
if ranks:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
sampler = torch.utils.data.DistributedSampler(data) if ranks else torch.utils.data.RandomSampler(data)
optimizer, seen, start = torch.optim.SGD(model.parameters(), 0.01), 0, time.perf_counter()
for images, labels in torch.utils.data.DataLoader(data, 128, sampler=sampler, num_workers=2):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
    if (seen := seen + len(labels)) >= int(sys.argv[3]):
        break
print(json.dumps({"of": len(data), "seen": seen, "rate": seen / (time.perf_counter() - start)}))
"""


def pictures(user, name, side, count):
    if not (user.folder / name).exists():
        user("run", "--", "python", "-c", DRAW, name, side, count)
    return name


def texts(user, name, count, lines, folders=200):
    """Write pieces of Python's own library."""
    if not (user.folder / name).exists():
        sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        text, choice = b"".join(map(Path.read_bytes, sources)).splitlines(keepends=True), random.Random(0)
        for number in range(folders):
            (user.folder / name / str(number)).mkdir(parents=True)
        for number in range(count):
            start = choice.randrange(len(text) - lines)
            content = b"".join([b"%d\n" % number, *text[start : start + lines]])
            (user.folder / f"{name}/{number % folders}/sample-{number:07}.txt").write_bytes(content)
    return name


def measured(user, *argv):
    """Return a command's seconds, and the most memory that all of its processes held."""
    start, most = time.perf_counter(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with psutil.Popen(argv, cwd=user.folder, **quiet) as child:
        while child.poll() is None:
            try:
                most = max(most, sum(each.memory_info().rss for each in (child, *child.children())))
                child.wait(0.2)
            except (psutil.TimeoutExpired, psutil.NoSuchProcess):
                pass
    assert not child.returncode
    return time.perf_counter() - start, most


def pack(user):
    cores = str(len(os.sched_getaffinity(0)))
    os.environ["TORCHKILN_JOBS"] = cores
    for name in pictures(user, "small", 64, IMAGES), texts(user, "text", IMAGES, 100):
        commands = {
            "pack": (*TORCHKILN, "pack", name, "--output", "pack.sqfs"),
            "mksquashfs": ("mksquashfs", name, "mksquashfs.sqfs", "-noappend", "-processors", cores),
        }
        rounds = [{tool: measured(user, *argv)[0] for tool, argv in commands.items()} for _ in range(ROUNDS)]
        for tool in commands:
            size = (user.folder / f"{tool}.sqfs").stat().st_size
            print(f"{name}, {tool}: {median(each[tool] for each in rounds):.1f} s for {size / 1e6:.0f} MB", flush=True)
            (user.folder / f"{tool}.sqfs").unlink()


def million(user):
    for count in 100_000, 1_000_000:
        sources = [name := texts(user, f"flat-{count}", count, 3, folders=1)]
        if count == 1_000_000:
            sources += [f"{name}.tar", f"{name}.zip"]
            if not (user.folder / f"{name}.zip").exists():
                user.shell("tar", "-cf", f"{name}.tar", name)
                shutil.make_archive(user.folder / name, "zip", user.folder, name)
        for source in sources:
            seconds, memory = measured(user, *TORCHKILN, "pack", source, "--output", "pack.sqfs")
            print(f"{source}: {seconds:.1f} s and {memory / 1e6:.0f} MB of memory", flush=True)


def set_cached(path, is_cached):
    with path.open("rb", buffering=0) as file:
        while is_cached and file.read(1 << 20):
            pass
        if not is_cached:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(user):
    user.write("train.py", TRAIN)
    for name, side, count, sample in ("small", 64, IMAGES, 30_000), ("large", 400, 20_000, 4000):
        user("pack", pictures(user, name, side, count))
        os.sync()
        ways = {"folder": ("--", name), "pack": (f"--data={name}.sqfs:/data", "--", "/data")}
        for cache in "cold", "warm":
            rates = {way: [] for way in ways}
            for way in [*ways] * ROUNDS:
                *options, folder = ways[way]
                files = (user.folder / name).glob("*/*") if way == "folder" else [user.folder / f"{name}.sqfs"]
                for path in files:
                    set_cached(path, cache == "warm")
                said = user("run", *options, "python", "train.py", folder, min(side, 224), sample).stdout
                rates[way].append(json.loads(said)["rate"])
            plain, packed = map(median, rates.values())
            print(f"{name}, {cache}: {packed:.0f} images/s beside {plain:.0f}, or {packed / plain:.2f}", flush=True)


def nodes(user):
    user.write("train.py", TRAIN)
    user("pack", pictures(user, "small", 64, IMAGES))
    epoch = ("--data=small.sqfs:/data", "--", "python", "train.py", "/data", 32, IMAGES)
    print("run:", user("run", *epoch).stdout, flush=True)
    with tempfile.TemporaryDirectory() as work, slurm.running_slurm(Path(work)) as conf:
        job = ("submit", "--nodes=2", "--distributed", "--stage", "--cpus=4", "--wait", *epoch)
        print(user(*job, SLURM_CONF=conf, GLOO_SOCKET_IFNAME="lo").stdout)


if __name__ == "__main__":
    for part in sys.argv[2:] or ("pack", "million", "read", "nodes"):
        globals()[part](User(Path(sys.argv[1]).resolve()))
