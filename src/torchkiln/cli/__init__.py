"""The commands, as an Invoke collection. Add it to your own tasks.py to get them there.

Each command imports its workflow when it runs, which keeps `--help` quick.
"""

from invoke import Collection

from torchkiln.cli.commands import (
    bench,
    build,
    clean,
    compare,
    convert,
    init,
    inspect,
    lock,
    pack,
    packages,
    push,
    run,
    runs,
    submit,
)

__all__ = ["collection"]

GROUPS = {
    "Build an image": (build.build, lock.lock, lock.flavors, init.init),
    "Change its packages": (packages.add, packages.remove, packages.why, packages.diff),
    "Work in it": (run.run, run.wrap, run.kernel, pack.pack, bench.doctor),
    "Work on a cluster": (submit.submit, submit.jobs, submit.logs, submit.explain, run.shell, init.download, bench.fit),
    "Make a result again": (runs.runs, runs.replay, runs.archive),
    "Time it": (bench.bench, compare.compare, compare.report),
    "Hand it over, or tidy up": (
        push.push,
        inspect.inspect,
        inspect.verify,
        convert.export,
        convert.convert,
        clean.clean,
    ),
}
collection = Collection(*(command for commands in GROUPS.values() for command in commands))
