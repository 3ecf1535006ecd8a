"""Running bench/ in an image or under any Python, and reading its JSON."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from torchkiln.assets import BENCH
from torchkiln.errors import DeviceError, InputError, ToolFailed
from torchkiln.image.builds import Image
from torchkiln.image.runtime import Launcher, Prefixed, launcher
from torchkiln.project import Project
from torchkiln.records import Record, parse_record
from torchkiln.results.model import Diagnosis, Result

R = TypeVar("R", bound=Record)

_MOUNT_POINT = "/mnt"


@dataclass(frozen=True)
class Subject:
    """Something that bench/ can be run in."""

    project: Project
    launcher: Launcher
    program: tuple[str, ...]

    def diagnose(self, device: str = "auto") -> Diagnosis:
        return self._ask(Diagnosis, "Checking", ["doctor", f"--device={device}"])

    def benchmark(self, options: Sequence[str]) -> Result:
        return self._ask(Result, "Timing", ["--output=", *options])

    def _ask(self, kind: type[R], label: str, arguments: Sequence[str]) -> R:
        with self.project.reporter.stage(label):
            done = self.launcher.capture([*self.program, *arguments, "--json"])
            # A library may print before the JSON does.
            if found := re.search(r"^\{$.*^\}$", done.stdout, re.MULTILINE | re.DOTALL):
                return parse_record(kind, found[0], "the output of bench/", "build the image again")
            if refusal := re.search(r"^error: (.*)\nhint: (.*)", done.stderr, re.MULTILINE):
                error = DeviceError if done.code == DeviceError.exit_code else InputError
                raise error(refusal[1], refusal[2])
            raise ToolFailed(f"{self.program[0]} gave no result (exit code {done.code})", "", done.tail)


@contextmanager
def in_image(project: Project, image: Image, *, offline: bool = False) -> Iterator[Subject]:
    # Someone else's image has no bench/, so ours is bound in.
    binds = [] if image.manifest else [f"{BENCH}:{_MOUNT_POINT}:ro"]
    with launcher(project, image, binds, offline=offline) as found:
        yield Subject(project, found, ("torchkiln-bench",) if image.manifest else ("python3", _MOUNT_POINT))


@contextmanager
def under_python(project: Project, python: str) -> Iterator[Subject]:
    program = shutil.which(Path(python, "bin/python") if Path(python).is_dir() else python)
    if not program:
        raise InputError(f"{python} is not a Python that can be run", "give the path of an environment's bin/python")
    yield Subject(project, Prefixed((), dict(os.environ)), (str(program), str(BENCH)))
