"""Running bench/ in an image or under any Python, and reading its JSON."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from torchkiln import process
from torchkiln.assets import BENCH
from torchkiln.errors import DeviceError, InputError, ToolFailed
from torchkiln.image.store import Image
from torchkiln.project import Project
from torchkiln.records import Record, parse_record
from torchkiln.results.model import Diagnosis, Fit, Result
from torchkiln.runtime.apptainer import ArgvLauncher, Launcher, launcher

R = TypeVar("R", bound=Record)

_MOUNT_POINT = "/mnt"


@dataclass(frozen=True)
class BenchTarget:
    """Something that bench/ can be run in."""

    project: Project
    launcher: Launcher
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
        done = self.launcher.capture([*self.program, *arguments, "--json"])
        # A library may print before the JSON does.
        if found := re.search(r"^\{$.*^\}$", done.stdout, re.MULTILINE | re.DOTALL):
            return parse_record(kind, found[0], "the output of bench/", "build the image again")
        if refusal := re.search(r"^error: (.*)\nhint: (.*)", done.stderr, re.MULTILINE):
            error = {kind.exit_code: kind for kind in (DeviceError, ToolFailed)}.get(done.code, InputError)
            raise error(refusal[1], refusal[2])
        raise ToolFailed(f"{self.program[0]} gave no result (exit code {done.code})", "", done.tail)


def benchmark_in_turns(project: Project, images: Sequence[Image], options: Sequence[str]) -> list[Result]:
    """All start at once and sample one process at a time, so that the machine's drift hits them alike."""
    with ExitStack() as stack:
        turns = stack.enter_context(TemporaryDirectory(prefix="torchkiln-"))
        subjects = [stack.enter_context(in_image(project, image, binds=[f"{turns}:{turns}"])) for image in images]
        arguments = ["--output=", *options, f"--take-turns={turns}"]
        with project.reporter.stage("Timing in turns"):
            return process.in_parallel([partial(subject._ask, Result, arguments) for subject in subjects])


@contextmanager
def in_image(
    project: Project, image: Image, *, binds: Sequence[str] = (), offline: bool = False, with_smi: bool = False
) -> Iterator[BenchTarget]:
    # Someone else's image has no bench/, so ours is bound in.
    ours = [] if image.manifest else [f"{BENCH}:{_MOUNT_POINT}:ro"]
    with launcher(project, image, [*ours, *binds], offline=offline, with_smi=with_smi) as found:
        yield BenchTarget(project, found, ("torchkiln-bench",) if image.manifest else ("python3", _MOUNT_POINT))


@contextmanager
def under_python(project: Project, python: str) -> Iterator[BenchTarget]:
    program = shutil.which(Path(python, "bin/python") if Path(python).is_dir() else python)
    if not program:
        raise InputError(f"{python} is not a Python that can be run", "give the path of an environment's bin/python")
    yield BenchTarget(project, ArgvLauncher((), dict(os.environ)), (str(program), str(BENCH)))
