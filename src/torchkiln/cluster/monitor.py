"""Watching the GPUs while a command runs here, with the functions that a job's script uses."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.system import process

FUNCTIONS = Path(__file__).with_name("monitor.sh")


@contextmanager
def monitoring(project: Project) -> Iterator[None]:
    with project.cache.scratch() as work:

        def call(function: str) -> process.Argv:
            return ["bash", "-c", f'. "$0" && {function}', FUNCTIONS, work / "samples"]

        with process.run_in_background(call('kiln_sample_gpus >"$1"')):
            yield
        (work / "samples").touch()
        sys.stdout.flush()
        for line in process.capture(call('kiln_report_gpus "$1"')).stderr.splitlines():
            say = project.reporter.warn if line.startswith("warning: ") else project.reporter.note
            say(line.removeprefix("warning: "))
