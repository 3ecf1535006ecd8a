"""Making the record of a run that is about to start, and telling the library what to add to it on the node."""

import glob
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime, timezone
from pathlib import Path
from secrets import token_hex

from torchkiln.cluster.endings import RECORDS
from torchkiln.cluster.models import hub_cache, locked_repositories
from torchkiln.cluster.script import Work
from torchkiln.cluster.snapshot import Snapshot, take_snapshot
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.project.request import DataRequest, JobRequest
from torchkiln.runs.builds import store_build
from torchkiln.runs.code import store_code
from torchkiln.runs.declared import Data, declared_data, through_the_project
from torchkiln.runs.digests import combined, file_digests, listing
from torchkiln.runs.masking import find_secrets
from torchkiln.runs.record import RunRecord
from torchkiln.runs.store import Store
from torchkiln.runtime.launch import launcher
from torchkiln.runtime.library import call_record_library
from torchkiln.runtime.mounts import can_mount
from torchkiln.runtime.run_spec import Recording, RunSpec
from torchkiln.system.errors import InputError

REPLAYS = "replays"
"""This folder of out/ has a folder for each replay."""
_LARGEST_LISTING = 1 << 20


@dataclass(frozen=True)
class Draft:
    """A record that is not saved yet, with the spec that makes the node add to it."""

    store: Store
    record: RunRecord
    spec: RunSpec

    def save(self, job: str = "") -> None:
        self.store.save(self.record.model_copy(update={"job": job}))


def draft_record(
    project: Project,
    spec: RunSpec,
    image: Image,
    data: Data,
    *,
    snapshot: Snapshot | None = None,
    job: tuple[JobRequest, Work] | None = None,
) -> Draft:
    """Store the code and the image's lock, hash the inputs, and return the record that names them."""
    store, root = Store(project.settings.runs_dir), project.root
    secrets = find_secrets(spec.env, [*spec.command, *(job[0].allocation.sbatch if job else ())])
    stamps = [call_record_library("kiln_stamp", path) for path in data.reads if job]  # before a file can change unseen
    copy = snapshot or _code_as_it_is(project, image, spec.command)
    code = store_code(project, store, copy, secrets, (*data.reads, *data.writes))
    words = {"command": spec.command, "env": spec.env}
    if job and spec.resources:
        words |= {"request": asdict(job[0]), "resources": spec.resources.model_dump()}
    record = RunRecord(
        id=new_id(),
        created=datetime.now(timezone.utc),
        root=str(root),
        workdir=str(project.subfolder),
        binds=tuple(mount for mount in spec.mounts if mount.required),
        data={pack.target: project.place(through_the_project(project, Path(pack.source))) for pack in spec.data},
        code=code,
        image=store_build(project, store, image),
        reads={project.place(path): _stored_digest(project, store, path) for path in data.reads},
        writes=tuple(project.place(path) for path in data.writes),
        models=locked_repositories(project),
        extras=spec.extras.packages if spec.extras else (),
        work=job[1] if job else None,
        **secrets.masked(words),
    )
    may_change = job and code.tree and not snapshot
    recording = Recording(
        path=str(store.folder / record.id),
        commit=record.code.commit or "",
        reads=tuple(map(str, data.reads if job else ())),
        stamps=tuple(stamps),
        writes=tuple(map(str, data.writes)),
        ignored=_own_files(project, data.writes),
        models=tuple(str(hub_cache(project) / each.folder) for each in record.models),
        root=str(root) if may_change else "",
        code=str(store.object_path(store.put(listing(store.tree(code.tree).files)))) if may_change else "",
    )
    return Draft(store, record, _with_data_mounted(project, spec, data).changed(recording=recording))


def new_id() -> str:
    """Return an id that starts with a letter, so that it is never taken for a job's."""
    return "abcdef"[int(token_hex(1), 16) % 6] + token_hex(6)[1:]


def run_recorded(project: Project, spec: RunSpec, image: Image, declared: DataRequest) -> int:
    """Record a run on this host, and return the program's exit code."""
    draft = draft_record(project, spec, image, declared_data(project, declared, spec.data))
    code = run_here(project, draft, spec.command)
    project.reporter.note(f"recorded as run {draft.record.id}")
    return code


def run_here(project: Project, draft: Draft, command: Sequence[str]) -> int:
    """Save a record, run its command on this host, and write its outcome."""
    with launcher(project, draft.spec) as found, project.cache.scratch() as work:
        draft.save()
        outcome, before = draft.store.outcome_path(draft.record.id), work / "before"
        call_record_library("kiln_record_start", outcome, before, spec=draft.spec)
        ending = ["CANCELLED"]
        try:
            code = found.run_attached(command)
            ending = ["FAILED" if code else "COMPLETED", str(code)]
        finally:
            with project.reporter.stage("Hashing the outputs"):
                call_record_library("kiln_record_end", outcome, before, *ending, spec=draft.spec)
    return code


def _code_as_it_is(project: Project, image: Image, command: Sequence[str]) -> Snapshot | None:
    own = image.manifest.project if image.manifest else None
    try:
        return take_snapshot(project, Path(), own.packages if own else (), command, follows_a_job=False)
    except InputError as error:
        project.reporter.warn(f"the record names the commit, and has no copy of the code: {error.message}")
        return None


def _stored_digest(project: Project, store: Store, path: Path) -> str:
    """Return an input's digest. A small folder's listing is stored, so that a replay can say which file has changed."""
    if not path.exists():
        return ""
    digests = file_digests(project, path)
    if path.is_dir() and len(text := listing(digests)) <= _LARGEST_LISTING:
        store.put(text)
    return combined(digests)


def _own_files(project: Project, writes: Sequence[Path]) -> tuple[str, ...]:
    """Return patterns for what lies among the outputs, and is written by torchkiln, git or Python itself."""
    settings, out = project.settings, project.settings.out_dir
    folders = (project.root / ".git", settings.runs_dir, settings.cache, settings.logs_dir / RECORDS, out / REPLAYS)
    patterns = [(folder, "") for folder in (*folders, out / "builds", out / ".in-use")]
    patterns += [(settings.logs_dir, f"/*-[0-9]*.{suffix}") for suffix in ("log", "sh")]
    among = ((folder, rest) for folder, rest in patterns if any(map(folder.is_relative_to, writes)))
    return tuple(glob.escape(str(folder)) + rest for folder, rest in among)


def _with_data_mounted(project: Project, spec: RunSpec, data: Data) -> RunSpec:
    """Let the program see its inputs and outputs outside the project. A new output needs the folder around it."""
    for path in (*data.reads, *data.writes):
        with suppress(StopIteration):
            folder = next(each for each in (path, *path.parents) if each.is_dir() and can_mount(str(each)))
            if not any(folder.is_relative_to(mount.source) and not mount.target for mount in spec.mounts):
                spec = spec.changed(mounts=(*spec.with_mount(folder).mounts[-1:], *spec.mounts))
    return spec
