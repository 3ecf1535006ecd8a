"""Watching the GPUs while a command runs here, with the sampler that a job uses."""

import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.system import process
from torchkiln.watch.findings.gpus import monitor_lines
from torchkiln.watch.record import Span, Task
from torchkiln.watch.smi import own_gpus

_READ_GPUS: process.Argv = ["bash", "-c", '. "$0" && kiln_read_gpus', Path(__file__).with_name("watch.sh")]
_PAUSE, _TIME_LIMIT = 2, 10


@contextmanager
def monitoring(project: Project) -> Iterator[None]:
    task, over = Task(socket.gethostname(), time.time(), time.time()), threading.Event()
    mask = os.environ.get("ROCR_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def sample() -> None:
        while True:
            printed = process.capture(_READ_GPUS, time_limit=_TIME_LIMIT).stdout
            task.add(Span(time.time(), _PAUSE, gpus=own_gpus(printed, mask, os.environ.get("SLURM_STEP_GPUS", ""))))
            if over.wait(_PAUSE):
                return

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    try:
        yield
    finally:
        over.set()
    sampler.join()
    sys.stdout.flush()
    for line in monitor_lines([task]):
        say = project.reporter.warn if line.startswith("warning: ") else project.reporter.note
        say(line.removeprefix("warning: "))
