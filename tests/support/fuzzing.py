"""Seeded tests can be turned into a long search: FUZZ=N tries N new inputs in each."""

import os
import time

FUZZ = int(os.environ.get("FUZZ", "0"))


def seeds(usual):
    return range(int(time.time()), int(time.time()) + FUZZ) if FUZZ else range(usual)
