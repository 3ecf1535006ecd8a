"""The commands, as an Invoke collection. Add it to your own tasks.py to get them there.

Each command imports its step when it runs, which keeps `--help` quick.
"""

from invoke import Collection

from torchkiln.cli.commands import bench, build, clean, compare, convert, init, lock, run, submit

__all__ = ["collection"]

collection = Collection(
    init.init,
    lock.flavors,
    lock.lock,
    build.build,
    convert.convert,
    convert.export,
    run.inspect,
    clean.verify,
    clean.clean,
    run.run,
    run.fit,
    init.download,
    init.kernel,
    submit.submit,
    submit.jobs,
    submit.shell,
    bench.doctor,
    bench.bench,
    compare.compare,
    compare.report,
)
