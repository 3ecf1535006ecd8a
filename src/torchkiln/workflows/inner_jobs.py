"""Preparing the jobs that a program outside any job submits from inside an image."""

from dataclasses import replace
from pathlib import Path

from torchkiln.cluster.script import Work, store_library
from torchkiln.cluster.snapshot import Snapshot
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import open_image
from torchkiln.project.model import Project
from torchkiln.project.request import DataRequest, JobRequest
from torchkiln.project.sites import find_site
from torchkiln.runs.declared import Data, declared_data
from torchkiln.runs.recording import draft_record
from torchkiln.runs.store import Store
from torchkiln.runtime.describe import describe_run
from torchkiln.runtime.library import assign, assignments, quote
from torchkiln.runtime.run_spec import Caller
from torchkiln.system.errors import InputError
from torchkiln.system.files import LOG_FILES, ignore_in_git
from torchkiln.system.reporter import Reporter
from torchkiln.workflows.jobs import snapshot_for_a_job


def job_prelude(project: Project, site: str, image_path: Path, caller: Caller) -> str:
    """Take a snapshot, save a record, and return the lines that go into each such job's script.

    runtime/slurm_jobs.sh reads the first line too. It adds the caller's own mounts, and Slurm brings its variables.
    """
    logs, image = project.settings.logs_dir, open_image(image_path)
    ignore_in_git(logs, LOG_FILES)
    spec = describe_run(project, find_site(project, site).for_a_job(1), image, "job")
    mounts = (*(mount for mount in spec.mounts if not mount.required), *caller.binds)
    spec = spec.changed(command=("sbatch",), mounts=mounts, data=caller.data, extras=caller.extras)
    snapshot = _snapshot(project, image)
    data, work = _data_of(project, caller), Work(kind="script")
    draft = draft_record(project, spec, image, data, snapshot=snapshot, job=(JobRequest(), work))
    draft.save()
    lines = [
        assign(logs=logs, snapshot=snapshot.folder if snapshot else ""),
        *assignments(draft.spec.changed(extras=None)),  # the caller's variables lead to them already
        assign(watch=["on=1"]),
    ]
    return "\n".join([*lines, f"source {quote(str(store_library(logs)))} || exit 3"])


def _data_of(project: Project, caller: Caller) -> Data:
    """Return the inputs and the outputs of the caller's record, or else those that a record of it would have."""
    if not caller.record:
        return declared_data(project, DataRequest(), caller.data)
    record = Store(Path(caller.record).parent).load(Path(caller.record).name).record
    return Data(*(tuple(project.root / place for place in places) for places in (record.reads, record.writes)))


def _snapshot(project: Project, image: Image) -> Snapshot | None:
    """Store the code as it is now. sbatch has no --no-snapshot, so a project that cannot be copied runs as it is."""
    try:
        snapshot = snapshot_for_a_job(replace(project, reporter=Reporter()), image, (), follows_a_job=False)
    except InputError as error:
        project.reporter.warn(f"the job runs the code that it finds when it starts: {error.message}")
        return None
    snapshot.write()
    return snapshot
