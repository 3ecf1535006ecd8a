"""Running a recorded run again in a fresh folder, and judging what comes out."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

from pydantic import TypeAdapter

from torchkiln.cluster.resources import parse_job_resources, parse_resources
from torchkiln.cluster.script import JobPlan, Work
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.project.request import AllocationRequest, JobRequest, ReplayRequest
from torchkiln.project.settings import BIND_FLAG, with_container_flags
from torchkiln.project.sites import find_site
from torchkiln.runs.archive.contents import INDEX, InArchive
from torchkiln.runs.archive.reader import runs_in
from torchkiln.runs.comparison import Finding, Leniency, compare_outputs
from torchkiln.runs.differences import likely_causes
from torchkiln.runs.masking import find_secrets, secrets_named_in, unmasked
from torchkiln.runs.recording import Draft, new_id, run_here
from torchkiln.runs.sources import InProject, Source
from torchkiln.runs.store import Run, Store
from torchkiln.runs.workspace import Workspace, mount_points
from torchkiln.runtime.data import refuse_a_runtime_that_cannot_mount
from torchkiln.runtime.describe import describe_run
from torchkiln.runtime.run_spec import Recording, RunSpec
from torchkiln.system.errors import InputError, UsageError
from torchkiln.workflows.jobs import plan_job

_SHARED = (
    "another run may have written a missing file: replay that run too, and then give this replay's folder to `replay`"
)
_UNRECORDED = (
    "the program draws random numbers with no seed, or uses an algorithm that is not deterministic: "
    "see torch.manual_seed and torch.use_deterministic_algorithms"
)


@dataclass(frozen=True)
class Replay:
    """A replay that has ended."""

    source: Source
    workspace: Workspace
    gaps: tuple[str, ...] = ()
    """These say what could not be restored."""


@dataclass(frozen=True)
class Verdict:
    id: str
    folder: str
    same: bool
    exit_code: int | None
    recorded_exit_code: int | None
    outputs: list[Finding]
    causes: list[str]


def parse_leniency(request: ReplayRequest) -> Leniency:
    def tolerance(flag: str, text: str) -> float:
        try:
            if math.isfinite(value := float(text or 0)) and value >= 0:
                return value
        except ValueError:
            pass
        raise InputError(f"{flag} cannot be {text!r}", "give a number that is not negative, as in 1e-5")

    return Leniency(tolerance("--rtol", request.rtol), tolerance("--atol", request.atol), tuple(request.ignore))


def earlier_replay(project: Project, folder: Path) -> Replay | None:
    """Return the replay in a folder of out/replays, so that it can be judged again."""
    workspace = Workspace(folder)
    if not ((replay := workspace.replay) and replay.record.replay_of):
        return None
    run, records = replay.record.replay_of[0], Path(replay.record.replay_of[1])
    if (records.parent / INDEX).exists():
        return Replay(next(each for each in runs_in(project, records.parent) if each.run.id == run), workspace)
    return Replay(InProject(project, Store(records).load(run)), workspace)


def require_replayable(run: Run, request: ReplayRequest) -> None:
    run.require_replayable()
    if run.needs_slurm and not request.submit:
        raise UsageError(f"run {run.id} was a job with several processes, which only Slurm can start", "add --submit")


def replay(source: Source, request: ReplayRequest, await_job: Callable[[JobPlan], object], *, quiet: bool) -> Replay:
    """Run it again, here or through `await_job`. A quiet one leaves the standard output to the caller."""
    run, workspace = source.run, Workspace.create(source.project, source.run)
    try:
        gaps = source.write_code(workspace.code)
        inputs, hub = source.checked_inputs(workspace.code), source.hub()
        project, command, image = _as_recorded(source, request, hub), _command(run, request), source.image()
        if image.kind == "env":
            message = f"run {run.id} used a plain environment, which has no mounts to keep a replay from its outputs"
            raise InputError(message, "record a run in a SIF")
        workspace.make_folders(run)
        job = _plan_job(project, source, request, image, command) if request.submit else None
        spec = job.spec if job else describe_run(project, find_site(project), image)
        spec = spec.changed(extras=source.extras())
        draft = _draft(run, workspace, workspace.in_place_of_the_original(project, run, spec, inputs, hub))
        for pack in draft.spec.data[:1]:
            refuse_a_runtime_that_cannot_mount(project, find_site(project), image, spec.way, spec.runtime, pack)
    except BaseException:
        workspace.remove()
        raise
    for gap in gaps:
        project.reporter.warn(gap)
    project.reporter.note(f"replaying run {run.id} in {project.label(workspace.code)}")
    with mount_points(draft.spec):
        if job:
            batch = job.batch.model_copy(update=run.record.code.model_dump(include={"commit", "clean"}))
            await_job(replace(job, spec=draft.spec, batch=batch, save_record=draft.save))
        else:
            run_here(project, draft, [*(("sh", "-c", 'exec "$@" >&2', "sh") if quiet else ()), *command])
    return Replay(source, workspace, tuple(gaps))


def judge(done: Replay, leniency: Leniency) -> Verdict:
    project, run, again = done.source.project, done.source.run, done.workspace.replay
    assert again
    again.require_replayable()
    findings = compare_outputs(done.source, done.workspace, leniency)
    code, recorded = again.outcome.exit_code, run.outcome.exit_code
    ends_alike = code == recorded or (recorded is None and code == 0)
    mismatches = [finding for finding in findings if finding.is_a_mismatch]
    same = ends_alike and not mismatches
    causes = [] if same else [*done.gaps, *likely_causes(run, again)]
    shared = [each for each in mismatches if each.state == "missing" and each.path in run.shared_outputs]
    if shared:
        causes.insert(0, _SHARED)
    if not ends_alike:
        causes.append("the program needs a file that no --reads named, or writes where no --writes did; see --bind")
    elif len(mismatches) > len(shared):
        causes.append(_UNRECORDED)
    return Verdict(run.id, project.label(done.workspace.folder), same, code, recorded, findings, causes)


def _as_recorded(source: Source, request: ReplayRequest, hub: Path) -> Project:
    """Return the project with the run's variables in place of today's, and only the binds of this command."""
    project, run = source.project, source.run
    variables = run.stamps | dict(_variables(project, run, request))
    if run.models:
        variables |= {"HF_HUB_CACHE": str(hub), "HF_HUB_OFFLINE": "1"}
    binds = tuple(entry for entry in project.settings.binds if entry.origin.file == BIND_FLAG)
    settings = with_container_flags(replace(project.settings, env=variables, binds=binds), env=request.env)
    return replace(project, settings=settings)


def _variables(project: Project, run: Run, request: ReplayRequest) -> Iterator[tuple[str, str]]:
    cores = run.hardware["cores"]
    if not request.submit and cores != str(len(os.sched_getaffinity(0))) and "OMP_NUM_THREADS" not in os.environ:
        yield "OMP_NUM_THREADS", cores  # sums come out in another order with another number of threads
    for name, value in run.variables.items():
        if missing := [secret for secret in secrets_named_in(value) if secret not in os.environ]:
            project.reporter.note(f"{name} held a secret, and stays unset; export {missing[0]} if the program needs it")
        elif name in run.record.env or name == "SLURM_ARRAY_TASK_ID" or name not in os.environ:
            yield name, unmasked(value, os.environ)


def _command(run: Run, request: ReplayRequest) -> list[str]:
    is_a_sweep_job = request.submit and run.record.work and run.record.work.kind == "each"
    words = run.record.command if is_a_sweep_job else run.command
    for secret in (name for word in words for name in secrets_named_in(word) if name not in os.environ):
        raise InputError(f"the command of run {run.id} held a secret, which was not recorded", f"export {secret}")
    return [unmasked(word, os.environ) for word in words]


def _plan_job(project: Project, source: Source, request: ReplayRequest, image: Image, command: list[str]) -> JobPlan:
    """Plan a job with the recorded resources. An option that is given now wins."""
    record = source.run.record
    recorded = TypeAdapter(JobRequest).validate_python(record.request or {})
    asked = recorded.allocation
    if isinstance(source, InArchive):  # its names mean nothing on another cluster
        asked = AllocationRequest(gpus=asked.gpus, time=asked.time, mem=asked.mem, cpus=asked.cpus)
    asked = replace(asked, **{name: value for name, value in vars(request.allocation).items() if value})
    if (tasks := parse_resources(recorded.allocation).tasks_per_node) > 1:  # the result depends on it
        asked = replace(asked, sbatch=(f"--ntasks-per-node={tasks}", *asked.sbatch))
    resources = parse_job_resources(replace(recorded, allocation=asked, after=(), after_any=(), array=""))
    work = record.work or Work()
    work = work.model_copy(update={"kind": "command" if work.kind == "line" else work.kind, "watch": ()})
    return plan_job(project, asked, [image], resources, work, command, name="replay")


def _draft(run: Run, workspace: Workspace, spec: RunSpec) -> Draft:
    """Return the replay's own record, which says where it ran and what it wrote."""
    variables = {name: value for name, value in spec.env.items() if name in (*run.variables, "OMP_NUM_THREADS")}
    changes = {"id": new_id(), "created": datetime.now(timezone.utc), "root": str(workspace.code), "job": ""}
    changes |= {"env": find_secrets(spec.env, ()).masked(variables), "replay_of": (run.id, str(run.store.folder))}
    record = run.record.model_copy(update=changes)
    writes = tuple(str(workspace.path_of(place)) for place in record.writes)
    workspace.store.folder.mkdir()
    recording = Recording(path=str(workspace.store.folder / record.id), writes=writes)
    return Draft(workspace.store, record, spec.changed(recording=recording))
