"""A small torch program that trains in many ways, healthy and not. Its one argument names a function below."""

import ctypes
import datetime
import os
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

RANK = int(os.environ.get("RANK", 0))


class Samples(Dataset):
    def __init__(self, prepare=lambda: None, width=256):
        self.prepare, self.values = prepare, torch.randn(width)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        self.prepare()
        return self.values


def network():
    return nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1))


def train(seconds=8, model=None, data=None, says=True, **loading):
    model, start = model or network(), time.monotonic()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for step, batch in enumerate(DataLoader(Samples() if data is None else data, batch_size=32, **loading)):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        if says and step % 100 == 0:
            print(f"step {step}", flush=True)
        goes_on = torch.tensor(int(time.monotonic() - start < seconds))
        if dist.is_initialized():
            dist.broadcast(goes_on, 0)
        if not goes_on:
            return


def evaluate(seconds):
    model, start = network(), time.monotonic()
    with torch.no_grad():
        while time.monotonic() - start < seconds:
            model(torch.randn(64, 256))
            time.sleep(0.02)


class SlowDisk:
    def __init__(self, seconds):
        self.pause = seconds

    def write(self, data):
        time.sleep(self.pause)
        self.pause = 0
        return len(data)

    def flush(self):
        pass


def together(seconds=4, **options):
    dist.init_process_group("gloo", **options)
    model = nn.parallel.DistributedDataParallel(network())
    train(seconds, model)
    return model


def as_one_of_two(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    train(6, nn.parallel.DistributedDataParallel(network()))


# Healthy runs.


def plain():
    train()


def brief():
    print(torch.ones(2).sum())


def silent():
    train(25, says=False)


def with_workers():
    train(num_workers=2)


def with_spawned_workers():
    train(20, data=torch.randn(100_000, 256), num_workers=1, multiprocessing_context="spawn")


def long_start():
    time.sleep(75)
    train()


def slow_first_batch():
    pauses = [12]
    train(20, data=Samples(lambda: pauses and time.sleep(pauses.pop())))


def reads_its_data_first():
    for _ in zip(range(60), DataLoader(Samples(lambda: time.sleep(0.1))), strict=False):
        pass
    train(12)


def evaluates():
    for _ in range(2):
        train(3)
        evaluate(8)


def slow_checkpoint():
    train(3)
    torch.save(network().state_dict(), SlowDisk(130))
    train(3)


def one_long_call():
    train(2)
    ctypes.PyDLL(None).sleep(20)  # it holds the GIL all that time
    train(2)


def survives_an_error():
    import traceback

    try:
        torch.empty(1 << 46)
    except RuntimeError:
        traceback.print_exc()
    train(4)


def prints_and_waits():
    for step in range(1000):
        print(step, flush=True)
        time.sleep(1)


def spawns_ranks():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_one_of_two, (f"{folder}/store",), nprocs=2)


def distributed():
    together(8)


def one_rank_evaluates():
    model = together()
    if RANK == 0:
        evaluate(70)
    dist.barrier()
    train(2, model)


def one_rank_saves():
    model = together()
    if RANK == 0:
        torch.save(model.state_dict(), SlowDisk(70))
    dist.barrier()
    train(2, model)


def one_rank_starts_late():
    time.sleep(30 * RANK)
    together()


def ranks_keep_meeting():
    dist.init_process_group("gloo")
    for _ in range(1000):
        time.sleep(2 * RANK)
        dist.barrier()


# Faults.


def slow_loader():
    train(12, data=Samples(lambda: time.sleep(0.01)))


def slow_workers():
    train(12, data=Samples(lambda: time.sleep(0.01)), num_workers=3)


def many_small_files():
    def read():
        time.sleep(0.005)  # as a parallel file system does
        Path(folder, str(random.randrange(500))).read_bytes()

    with tempfile.TemporaryDirectory() as folder:
        for number in range(500):
            Path(folder, str(number)).write_bytes(os.urandom(5000))
        train(12, data=Samples(read), num_workers=1)


def hangs():
    train(2)
    time.sleep(1000)  # the fault of hangs


def hangs_with_the_gil():
    ctypes.PyDLL(None).sleep(1000)  # the fault of hangs_with_the_gil


def one_rank_hangs(**options):
    model = together(**options)
    if RANK == 1:
        time.sleep(1000)  # the fault of one_rank_hangs
    train(100, model)


def collective_times_out():
    one_rank_hangs(timeout=datetime.timedelta(seconds=30))


def one_rank_raises():
    model = together()
    if RANK == 1:
        torch.ones(2) @ torch.ones(3)  # the fault of one_rank_raises
    train(100, model)


def one_rank_segfaults():
    model = together()
    if RANK == 1:
        segfaults()
    train(100, model)


def segfaults():
    ctypes.string_at(0)  # the fault of segfaults


def worker_raises():
    train(data=Samples(lambda: {}["label"]), num_workers=1)  # the fault of worker_raises


def outgrows_its_job():
    held = []
    while len(held) < 20:
        held.append(torch.ones(1 << 25))
        time.sleep(0.5)


def cannot_allocate():
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    torch.ones(1 << 32)  # the fault of cannot_allocate


def fills_shared_memory():
    next(iter(DataLoader(Samples(width=1 << 18), batch_size=32, num_workers=1)))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    if dist.is_initialized():
        dist.destroy_process_group()
