"""The commands, as an Invoke collection. Add it to your own tasks.py to get them there.

Each command imports its step when it runs, which keeps `--help` quick.
"""

from invoke import Collection

from torchkiln.cli import building, converting, judging, locking, measuring, using

__all__ = ["collection"]

collection = Collection(
    locking.flavors,
    locking.lock,
    building.build,
    converting.convert,
    converting.export,
    using.inspect,
    using.run,
    measuring.doctor,
    measuring.bench,
    judging.compare,
    judging.report,
)
