"""A small torch program that uses one GPU in several ways, healthy and not. Its one argument names a function below."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


def train(model, batches, seconds=20):
    model, start = model.cuda(), time.monotonic()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch.cuda()).float().square().mean()
        loss.backward()
        optimizer.step()
        if step % 200 == 0:
            print(f"step {step}: {loss.item():.3f}", flush=True)
        if time.monotonic() - start > seconds:
            return


def noise(*shape):
    while True:
        yield torch.randn(*shape, device="cuda")


def transformer():
    return nn.Sequential(*(nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(6)))


def convolutions():
    blocks = ((nn.Conv2d(n, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for n in (3, 64, 64, 64))
    return nn.Sequential(*(layer for block in blocks for layer in block))


class SlowImages(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.randn(3, 32, 32)


# Healthy runs.


def large_model():
    train(transformer(), noise(32, 512, 1024))


def small_model():
    train(convolutions(), noise(512, 3, 32, 32))


def recurrent_model():
    class Recurrent(nn.LSTM):
        def forward(self, batch):
            return super().forward(batch)[0]

    train(Recurrent(256, 512, 2), noise(400, 64, 256))


# Faults.


def stays_on_the_cpu():
    start = time.monotonic()
    while time.monotonic() - start < 8:
        torch.randn(256, 256) @ torch.randn(256, 256)


def slow_loader():
    train(convolutions(), DataLoader(SlowImages(), batch_size=32))


def sleeps_between_steps():
    train(convolutions(), (batch for batch in noise(512, 3, 32, 32) if not time.sleep(0.1)))


def too_large():
    train(transformer(), noise(4096, 512, 1024))


def bad_index():
    torch.ones(4, device="cuda")[torch.tensor([9], device="cuda")].item()


def kernel_waits():
    """Keep the GPU in one kernel that does nothing, as NCCL does while it waits for another rank."""
    train(convolutions(), noise(512, 3, 32, 32), 3)
    torch.cuda._sleep(4 * 10**10)
    torch.cuda.synchronize()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
