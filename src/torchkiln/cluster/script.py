"""Batch scripts that a person can read, keep and edit. These are pure functions; the text is in templates/."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln.cluster.allocation import Allocation
from torchkiln.cluster.endings import RECORDS
from torchkiln.cluster.snapshot import Snapshot
from torchkiln.runtime import bash
from torchkiln.runtime.container import ContainerSpec

TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Work:
    kind: str
    """This names a template: command, each, line (for --each in an array), distributed or bench."""
    argv: tuple[str, ...]
    """This is the command. For `each` and `line` it is the lines, and for `bench` its options."""
    monitor: bool = False
    mpi: str = ""
    """srun starts the command with this plugin."""
    starts_own_ranks: bool = False
    """The one task has several GPUs, and Lightning is to start a process for each."""


@dataclass(frozen=True, kw_only=True)
class JobPlan:
    name: str
    allocation: Allocation
    container: ContainerSpec
    runtime: bash.NodeRuntime
    images: tuple[Path, ...]
    tags: dict[Path, str] = field(default_factory=dict)
    """podman knows the images by these names."""
    work: Work
    doctor: tuple[str, ...]
    """The doctor checks this device in each image before the work starts."""
    folder: Path
    logs: Path
    commit: str | None = None
    clean: bool | None = None
    snapshot: Snapshot | None = None

    @property
    def script(self) -> str:
        job = self.allocation
        # Slurm reads % in a log's path as the start of a field.
        log = f"{str(self.logs / self.name).replace('%', '%%')}-{'%A_%a' if job.resources.array else '%j'}.log"
        options = [
            ("--job-name", self.name),
            ("--open-mode", "append"),
            *job.options,
            ("--chdir", str(self.folder)),
            ("--output", log),
        ]
        work_options = job.step_options(job.resources.tasks_per_node) if job.resources.tasks_per_node > 1 else []
        return bash.render(
            TEMPLATES / "job.sh.j2",
            self.snapshot.applied_to(self.container) if self.snapshot else self.container,
            self.runtime,
            directives=[bash.Verbatim(_directive(*option)) for option in options],
            job=job,
            records=self.logs / RECORDS,
            origin=self._origin,
            work_options=work_options + ([f"--mpi={self.work.mpi}"] if self.work.mpi else []),
            **{name: getattr(self, name) for name in ("name", "logs", "images", "tags", "work", "doctor", "snapshot")},
        )

    @property
    def _origin(self) -> str:
        """The log opens with this, so that it says by itself what has run."""
        code = f", submitted at commit {self.commit[:12]}{'' if self.clean else ' with changes'}" if self.commit else ""
        snapshot = f", from the snapshot {self.snapshot.folder.name}" if self.snapshot else ""
        return " and ".join(image.name for image in self.images) + code + snapshot


def _directive(name: str, value: str) -> str:
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"{name}{'=' if name.startswith('--') else ' '}{value}" if value else name
