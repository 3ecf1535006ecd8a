"""Waits for signals. Its handler takes a while, reads files of the image that are not cached, and then exits."""

import importlib
import os
import signal
import sys
import time

RANK = os.environ.get("RANK", "0")


def save(number, _):
    print(f"rank {RANK} got {signal.Signals(number).name}\n", end="", flush=True)
    time.sleep(3 if RANK == "0" else 0)
    importlib.import_module("xml.dom.minidom")
    print(f"rank {RANK} saved\n", end="", flush=True)
    sys.exit(int(sys.argv[1]))


ignores_warning = "IGNORE_FIRST_WARNING" in os.environ and "SLURM_RESTART_COUNT" not in os.environ
signal.signal(signal.SIGUSR1, signal.SIG_IGN if ignores_warning else save)
signal.signal(signal.SIGTERM, save)
print(f"rank {RANK} is ready\n", end="", flush=True)
time.sleep(600)
