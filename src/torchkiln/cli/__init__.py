"""The commands, as an Invoke collection. Add it to your own tasks.py to get them there.

Each command imports its step when it runs, which keeps `--help` quick.
"""

from invoke import Collection

from torchkiln.cli import building, converting, judging, keeping, locking, measuring, preparing, scheduling, using

__all__ = ["collection"]

collection = Collection(
    preparing.init,
    locking.flavors,
    locking.lock,
    building.build,
    converting.convert,
    converting.export,
    using.inspect,
    keeping.verify,
    keeping.clean,
    using.run,
    using.fit,
    preparing.download,
    preparing.kernel,
    scheduling.submit,
    scheduling.jobs,
    scheduling.shell,
    measuring.doctor,
    measuring.bench,
    judging.compare,
    judging.report,
)
