"""A training loop that saves when it is warned. Its first two runs are too slow to get past a third of the steps."""

import os
import signal
import sys
import time
from pathlib import Path

warned = []
signal.signal(signal.SIGUSR1, lambda *_: warned.append(True))

import torch  # noqa: E402

STEPS, checkpoint = 30, Path(sys.argv[1])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
velocity, first = [torch.zeros_like(each) for each in model.parameters()], 0
if checkpoint.exists():
    weights, velocity, random_state, first = torch.load(checkpoint)
    model.load_state_dict(weights)
    torch.set_rng_state(random_state)
for step in range(first, STEPS):
    if "SLURM_JOB_ID" in os.environ and step == first + STEPS // 3:
        while not warned:
            time.sleep(0.1)
        torch.save([model.state_dict(), velocity, torch.get_rng_state(), step], checkpoint)
        print("saved at step", step)
        sys.exit(75)
    inputs = torch.randn(32, 8)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).pow(2).mean()
    model.zero_grad()
    loss.backward()
    with torch.no_grad():
        for parameter, speed in zip(model.parameters(), velocity, strict=True):
            parameter -= 0.01 * speed.mul_(0.9).add_(parameter.grad)
print("final loss", loss.item())
