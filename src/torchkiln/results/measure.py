"""Running bench/ in an image or under any Python, and reading its JSON."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from torchkiln.project.model import Project
from torchkiln.results.model import Diagnosis, Fit, Result
from torchkiln.runtime.launch import launcher
from torchkiln.runtime.run_spec import RunSpec
from torchkiln.system import process
from torchkiln.system.assets import BENCH
from torchkiln.system.errors import DeviceError, InputError, ToolFailed
from torchkiln.system.records import Record, parse_record
from torchkiln.system.tasks import in_parallel

R = TypeVar("R", bound=Record)

_MOUNT_POINT = "/mnt"


@dataclass(frozen=True)
class BenchTarget:
    """Something that bench/ can be run in."""

    project: Project
    capture: Callable[[Sequence[str]], process.ProcessResult]
    program: tuple[str, ...]

    def diagnose(self, options: Sequence[str] = ()) -> Diagnosis:
        with self.project.reporter.stage("Checking"):
            return self._ask(Diagnosis, ["doctor", *options])

    def benchmark(self, options: Sequence[str]) -> Result:
        with self.project.reporter.stage("Timing"):
            return self._ask(Result, ["--output=", *options])

    def fit(self, target: str, options: Sequence[str]) -> Fit:
        with self.project.reporter.stage("Searching"):
            return self._ask(Fit, ["fit", target, *options])

    def _ask(self, kind: type[R], arguments: Sequence[str]) -> R:
        done = self.capture([*self.program, *arguments, "--json"])
        # A library may print before the JSON does.
        if found := re.search(r"^\{$.*^\}$", done.stdout, re.MULTILINE | re.DOTALL):
            return parse_record(kind, found[0], "the output of bench/", "build the image again")
        if refusal := re.search(r"^error: (.*)\nhint: (.*)", done.stderr, re.MULTILINE):
            error = {kind.exit_code: kind for kind in (DeviceError, ToolFailed)}.get(done.code, InputError)
            raise error(refusal[1], refusal[2])
        raise ToolFailed(f"{self.program[0]} gave no result (exit code {done.code})", "", done.tail)


def benchmark_in_turns(
    project: Project, specs: Sequence[RunSpec], options: Sequence[str], *, our_bench: bool
) -> list[Result]:
    """Start all at once and let them sample one at a time, so that the machine's drift hits them alike."""
    with ExitStack() as stack:
        turns = stack.enter_context(TemporaryDirectory(prefix="torchkiln-"))
        specs = [spec.with_mount(turns) for spec in specs]
        targets = [stack.enter_context(in_image(project, spec, our_bench=our_bench)) for spec in specs]
        arguments = ["--output=", *options, f"--take-turns={turns}"]
        with project.reporter.stage("Timing in turns"):
            return in_parallel([partial(target._ask, Result, arguments) for target in targets])


@contextmanager
def in_image(project: Project, spec: RunSpec, *, our_bench: bool = False) -> Iterator[BenchTarget]:
    program: tuple[str, ...] = ("torchkiln-bench",)
    if our_bench and spec.runtime.name == "env":
        program = ("python3", str(BENCH))
    elif our_bench or not spec.image.id:  # someone else's image has no bench/, so ours is mounted
        spec, program = spec.with_mount(BENCH, _MOUNT_POINT, read_only=True), ("python3", _MOUNT_POINT)
    with launcher(project, spec) as found:
        yield BenchTarget(project, found.capture, program)


@contextmanager
def under_python(project: Project, python: str) -> Iterator[BenchTarget]:
    program = shutil.which(Path(python, "bin/python") if Path(python).is_dir() else python)
    if not program:
        raise InputError(f"{python} is not a Python that can be run", "give the path of an environment's bin/python")
    yield BenchTarget(project, process.capture, (str(program), str(BENCH)))
