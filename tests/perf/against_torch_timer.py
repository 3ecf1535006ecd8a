"""Our medians over those of torch.utils.benchmark, for the same steps. Run it from a checkout, in an image:

torchkiln run --image cpu -- python -m tests.perf.against_torch_timer
"""

from statistics import median

import torch
from torch.utils.benchmark import Timer

from bench import timing, workloads

steps = [each.prepare(torch, each.cpu_size, "cpu", torch.float32).step for each in workloads.COMPUTING]
timers = [Timer("step()", globals={"step": step}, num_threads=torch.get_num_threads()) for step in steps]
ratios = [[] for _ in steps]
for _ in range(50):  # in brief turns, so that drift cancels
    for found, samples, timer in zip(ratios, timing.sample(steps, lambda: None, 0), timers, strict=True):
        found.append(median(samples) / timer.blocked_autorange(min_run_time=0.1).median)
for each, found in zip(workloads.COMPUTING, ratios, strict=True):
    print(f"{each.name}: {median(found):.3f}")
