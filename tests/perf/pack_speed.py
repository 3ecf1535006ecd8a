"""How fast `pack` writes, beside mksquashfs, and how fast a DataLoader reads a pack, beside the plain folder.

    python -m tests.perf.pack_speed FOLDER [pack] [million] [read] [nodes]

FOLDER is a project with a cpu image, and gets 15 GB of data. `nodes` starts a Slurm, and so needs root.
"""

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
import os, sys, time, torch, torch.distributed as dist
from torchvision import datasets, transforms as T
torch.set_num_threads(1)
side = int(sys.argv[1])
steps = T.Compose([T.RandomResizedCrop(side), T.RandomHorizontalFlip(), T.ToTensor()])
model = torch.nn.Sequential(torch.nn.AvgPool2d(side // 4), torch.nn.Flatten(), torch.nn.Linear(48, 200))
optimizer, packed = torch.optim.SGD(model.parameters(), 0.01), datasets.ImageFolder("/data", steps)

def train(data, sampler):
    start = time.perf_counter()
    for images, labels in torch.utils.data.DataLoader(data, 50, sampler=sampler, num_workers=2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return time.perf_counter() - start
"""
AN_EPOCH = """
ranks = int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
sampler = torch.utils.data.DistributedSampler(packed, ranks, int(os.environ.get("RANK", 0)))
print(f"trained on {len(sampler)} of {len(packed)} images in {train(packed, sampler):.0f} s")
"""
# The folder and the pack take brief turns, so that a busy machine slows both alike.
IN_TURNS = """
plain, turn = datasets.ImageFolder(sys.argv[2], steps), int(sys.argv[3])
for path in sys.argv[2] + ".sqfs", *(path for path, _ in plain.samples):
    with open(path) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
turns = [each.tolist() for each in torch.randperm(len(plain)).split(turn)[:12]]
for epoch in "from the disk", "from the page cache":
    seconds = [(train(packed, each), train(plain, each)) for each in turns]
    rates = [turn * len(turns) / sum(column) for column in zip(*seconds)]
    print(f"{sys.argv[2]}, {epoch}: {rates[0]:.0f} images/s beside {rates[1]:.0f}, or {rates[0] / rates[1]:.2f}")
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


def read(user):
    for name, side, count, turn in ("small", 64, IMAGES, 2000), ("large", 400, 20_000, 400):
        user("pack", pictures(user, name, side, count))
        os.sync()
        program = ("python", "-c", TRAIN + IN_TURNS, min(side, 224), name, turn)
        print(user("run", f"--data={name}.sqfs:/data", "--", *program).stdout, end="", flush=True)


def nodes(user):
    user.write("train.py", TRAIN + AN_EPOCH)
    user("pack", pictures(user, "small", 64, IMAGES))
    epoch = ("--data=small.sqfs:/data", "--", "python", "train.py", 32)
    print("run:", user("run", *epoch).stdout, flush=True)
    with tempfile.TemporaryDirectory() as work, slurm.running_slurm(Path(work)) as conf:
        job = ("submit", "--nodes=2", "--distributed", "--stage", "--cpus=4", "--wait", *epoch)
        print(user(*job, SLURM_CONF=conf, GLOO_SOCKET_IFNAME="lo").stdout)


if __name__ == "__main__":
    for part in sys.argv[2:] or ("pack", "million", "read", "nodes"):
        globals()[part](User(Path(sys.argv[1]).resolve()))
