"""Batch scripts that a person can read, keep and edit. These are pure functions; the text is in templates/."""

import re
from dataclasses import dataclass
from pathlib import Path

from torchkiln.cluster.allocation import Allocation
from torchkiln.runtime import bash
from torchkiln.runtime.container import ContainerSpec

TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Work:
    kind: str
    """This names a template: command, each, distributed or bench."""
    argv: tuple[str, ...]
    """This is the command. For `each` it is the lines, and for `bench` its options."""
    monitor: bool = False


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    name: str
    allocation: Allocation
    container: ContainerSpec
    runtime: bash.NodeRuntime
    images: tuple[Path, ...]
    work: Work
    doctor: tuple[str, ...]
    """The doctor checks this device in each image before the work starts."""
    folder: Path
    logs: Path

    @property
    def script(self) -> str:
        # Slurm reads % in a log's path as the start of a field.
        log = f"{str(self.logs / self.name).replace('%', '%%')}-%j.log"
        options = [
            ("--job-name", self.name),
            *self.allocation.options,
            ("--chdir", str(self.folder)),
            ("--output", log),
        ]
        directives = [bash.Verbatim(_directive(*option)) for option in options]
        values = {"name": self.name, "logs": self.logs, "images": self.images, "work": self.work, "doctor": self.doctor}
        return bash.render(
            TEMPLATES / "job.sh.j2", self.container, self.runtime, directives=directives, job=self.allocation, **values
        )


def _directive(name: str, value: str) -> str:
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"{name}{'=' if name.startswith('--') else ' '}{value}" if value else name
