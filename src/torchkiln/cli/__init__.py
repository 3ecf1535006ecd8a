"""The commands, as an Invoke collection. Add it to your own tasks.py to get them there.

Each command imports its workflow when it runs, which keeps `--help` quick.
"""

from invoke import Collection

from torchkiln.cli.command import Command
from torchkiln.cli.commands import bench, build, clean, compare, convert, init, inspect, lock, run, submit

__all__ = ["collection"]

_MODULES = (bench, build, clean, compare, convert, init, inspect, lock, run, submit)
collection = Collection(*(each for module in _MODULES for each in vars(module).values() if isinstance(each, Command)))
