"""Batch scripts that a person can read, keep and edit. A script only sets variables and calls the bash library."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchkiln.cluster.allocation import Allocation
from torchkiln.cluster.endings import RECORDS
from torchkiln.cluster.snapshot import Snapshot
from torchkiln.cluster.watching import store_watcher, watcher_name
from torchkiln.runtime.library import assign, assignments, library_text, quote
from torchkiln.runtime.run_spec import ImageRef, RunSpec
from torchkiln.system.assets import RECORD_LIBRARY
from torchkiln.system.files import sha256, write_atomic
from torchkiln.system.records import Model

Kind = Literal["command", "line", "each", "distributed", "bench", "script"]

_PARTS = [Path(__file__).with_name(name) for name in ("job.sh", "work.sh", "supervisor.sh", "watch.sh", "stage.sh")]
_PARTS += [Path(__file__).with_name("submitted.sh"), RECORD_LIBRARY]


class Work(Model):
    """How a job runs the command of its RunSpec."""

    kind: Kind = "command"
    """This names a function of work.sh. A sweep's command is its lines, and the benchmark's is its options."""
    watch: tuple[str, ...] = ()
    """These are the watcher's settings. Work that has none is not watched."""
    stage: bool = False
    """The packs are copied to each node's own disk first."""
    mpi: str = ""
    """srun starts the command with this plugin."""
    starts_own_ranks: bool = False
    """The one task has several GPUs, and Lightning is to start a process for each."""


class Batch(Model):
    """What a batch script needs besides its RunSpec."""

    name: str
    folder: str
    logs: str
    work: Work
    images: tuple[ImageRef, ...]
    doctor: tuple[str, ...] = ()
    """The doctor checks this device in each image before the work starts."""
    commit: str | None = None
    clean: bool | None = None
    snapshot: str = ""


@dataclass(frozen=True)
class JobPlan:
    spec: RunSpec
    batch: Batch
    allocation: Allocation
    snapshot: Snapshot | None = None
    save_record: Callable[[str], None] | None = None
    """This saves the record of the run, given the job's id. A script that is only printed has none yet."""


def job_script(spec: RunSpec, batch: Batch, library: Path | None = None) -> str:
    """Return the script, which reads the library from the given file, or else holds a copy of it."""
    resources, work = spec.resources, batch.work
    assert resources
    # Slurm reads % in a log's path as the start of a field.
    is_array = "--array" in dict(resources.options)
    log = f"{batch.logs.replace('%', '%%')}/{batch.name}-{'%A_%a' if is_array else '%j'}.log"
    options = [("--job-name", batch.name), ("--open-mode", "append"), *resources.options]
    options += [("--chdir", batch.folder), ("--output", log)]
    others = batch.images if len(batch.images) > 1 else ()
    has_ranks = work.kind == "distributed" or (resources.tasks > 1 and work.kind != "each")
    separator = " \\\n    " if work.kind in ("each", "line") else " "
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_directive(*option)}" for option in options),
        "# Written by torchkiln, and yours to edit. It needs no torchkiln on the node.",
        "# shellcheck disable=SC1091,SC2016,SC2034",
        *assignments(spec),
        assign(name=batch.name, logs=batch.logs, origin=_origin(batch), snapshot=batch.snapshot),
        assign(images=[image.path for image in others], tags=[image.tag for image in others], doctor=batch.doctor),
        assign(nodes=resources.nodes, gpus=resources.gpus, step_options=resources.node_step),
        assign(warn=resources.warn, requeues=None if resources.requeues is None else str(resources.requeues)),
        assign(
            work=f"kiln_{work.kind}",
            work_options=[*resources.work_step, *([f"--mpi={work.mpi}"] if work.mpi else [])],
            ranks=has_ranks,
            master_suffix=resources.master_suffix if has_ranks else "",
            mpi=work.mpi not in ("", "none") and resources.tasks > 1,
            own_ranks=work.starts_own_ranks,
            watch=work.watch,
            stage=work.stage,
        ),
        f"source {quote(str(library))} || exit 3" if library else f"\n{_library()}",
        separator.join(["kiln_job", *map(quote, spec.command)]),
    ]
    return "".join(f"{line}\n" for line in lines if line)


def store_library(logs: Path) -> Path:
    """Copy the library beside the logs, under its hash, so that no upgrade changes a queued job."""
    text = _library().encode()
    path = logs / RECORDS / "lib" / f"{sha256([text])[:12]}.sh"
    if not (path.exists() and path.read_bytes() == text):
        write_atomic(path, text)
    store_watcher(path.parent)
    return path


def _library() -> str:
    return f"{library_text(*_PARTS)}\n{assign(watcher=watcher_name())}\n"


def _origin(batch: Batch) -> str:
    """Return what the log opens with, so that it says by itself what has run."""
    code = f", submitted at commit {batch.commit[:12]}{'' if batch.clean else ' with changes'}" if batch.commit else ""
    snapshot = f", from the snapshot {Path(batch.snapshot).name}" if batch.snapshot else ""
    return " and ".join(Path(image.path).name for image in batch.images) + code + snapshot


def _directive(name: str, value: str) -> str:
    if re.search(r"""[\s"'\\#]""", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"{name}{'=' if name.startswith('--') else ' '}{value}" if value else name
