"""The folder of records. Every file in it has one writer, or is named by its content, so it needs no lock.

ID.json       What was asked for. The machine that submits the run writes it.
ID.outcome    What happened. The machine that does the run writes it.
objects/      The files of the code and of the image's lock, each named by its sha256 and stored once.
"""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torchkiln.cluster.models import HubRepository
from torchkiln.runs.catalog import record_id, run_ids
from torchkiln.runs.outcome import NOT_STARTED, SUFFIX, Outcome, read_outcome
from torchkiln.runs.record import RunRecord, Tree, plain_path
from torchkiln.system.errors import InputError
from torchkiln.system.files import replacing, sha256, write_atomic, write_private
from torchkiln.system.records import parse_record, read_record

_RESTORE = "restore it from git or from a backup"
# A project's own rules for line endings or for *.json must not reach the records.
_FOR_GIT = {".gitattributes": "* -text\nobjects/** -diff linguist-generated\n", ".gitignore": "!*\n.*.part\n"}


@dataclass(frozen=True)
class Store:
    folder: Path

    def record_path(self, run: str) -> Path:
        return self.folder / f"{record_id(run)}.json"

    def outcome_path(self, run: str) -> Path:
        return self.folder / f"{run}{SUFFIX}"

    def object_path(self, digest: str) -> Path:
        return self.folder / "objects" / digest[:2] / digest[2:]

    def save(self, record: RunRecord) -> None:
        for name, text in _FOR_GIT.items():
            if not (self.folder / name).exists():
                write_atomic(self.folder / name, text)
        # A secret with a bland name is not recognized, so the values of --env are shown to nobody unasked.
        (write_private if record.env else write_atomic)(self.record_path(record.id), record.to_json().encode())

    def load(self, run: str) -> "Run":
        record = read_record(RunRecord, self.record_path(run), str(self.record_path(run)), _RESTORE)
        return Run(run, record, read_outcome(self.outcome_path(run)), self)

    def put(self, content: bytes, mode: int = 0o644) -> str:
        """Store some bytes unless they are there, and return their digest. Those who may read them stay the same."""
        path = self.object_path(digest := sha256([content]))
        if not (path.is_file() and path.stat().st_size == len(content)):
            with replacing(path) as draft:
                draft.touch(mode & 0o644 | 0o600, exist_ok=False)
                draft.write_bytes(content)
        return digest

    def get(self, digest: str) -> bytes:
        path = self.object_path(digest)
        if not path.is_file() or sha256([content := path.read_bytes()]) != digest:
            raise InputError(f"the record needs {path}, which is missing or damaged", _RESTORE)
        return content

    def put_tree(self, tree: Tree) -> str:
        return self.put(tree.to_json().encode())

    def tree(self, digest: str | None) -> Tree:
        if not digest:
            return Tree(files={})
        return parse_record(Tree, self.get(digest), str(self.object_path(digest)), _RESTORE)


@dataclass(frozen=True)
class Run:
    """One start of a recorded command. The tasks of an array share a record, and each has an outcome."""

    id: str
    record: RunRecord
    outcome: Outcome
    store: Store

    @property
    def command(self) -> tuple[str, ...]:
        """Return one command that does this run's work. A sweep's record has its lines instead."""
        if script := self.outcome.last("script"):
            return ("sbatch", script)
        lines, kind = self.record.command, self.record.work.kind if self.record.work else "command"
        if kind == "line" and (task := self.variables.get("SLURM_ARRAY_TASK_ID", "")).isdecimal():
            return ("sh", "-c", *lines[int(task) :][:1])
        if kind in ("each", "line"):
            return ("sh", "-c", 'for line; do sh -c "$line" || code=1; done; exit "${code:-0}"', "sh", *lines)
        return lines

    @property
    def needs_slurm(self) -> bool:
        """Return whether the run had several processes that work together."""
        work, resources = self.record.work, self.record.resources
        if not (work and resources) or work.kind == "each":
            return False
        return work.kind == "distributed" or resources.tasks > 1

    @property
    def stamps(self) -> dict[str, str]:
        """Return the variables that told the program which run it is."""
        build, commit = self.record.image.id, self.record.code.commit or ""
        return {"TORCHKILN_RUN": self.id, "TORCHKILN_BUILD": build, "TORCHKILN_COMMIT": commit}

    @property
    def folders_at_the_start(self) -> list[str]:
        """Return the folders that the run found among its outputs."""
        return [self.place_of(path) for path in self.outcome.facts.get("folder", ())]

    @property
    def inputs(self) -> dict[str, str]:
        """Return each input's digest as the run found it. The node hashes one again if it changed in the queue."""
        found = self.outcome.pairs("read")
        return {path: found.get(str(n), digest) for n, (path, digest) in enumerate(self.record.reads.items())}

    @cached_property
    def outputs(self) -> dict[str, str]:
        """Return the digest of each file that the run wrote."""
        return {self.place_of(path): digest for path, digest in self.outcome.checksums("wrote").items()}

    @cached_property
    def shared_outputs(self) -> dict[str, list[str]]:
        """Return the outputs that other runs of the same time list too, each with the ids of those runs.

        A run lists all that changed among its outputs while it lasted, so the records do not say which one wrote it.
        """
        shared, own = dict[str, list[str]](), self.outcome.checksums("wrote").items()
        for other in sorted(set(run_ids(self.store.folder)) - {self.id}):
            if (outcome := read_outcome(self.store.outcome_path(other))).overlaps(self.outcome):
                for path, _ in outcome.checksums("wrote").items() & own:
                    shared.setdefault(self.place_of(path), []).append(other)
        return shared

    @property
    def models(self) -> list[HubRepository]:
        """Return the project's models and data sets, each at the commit that the run's cache gave for its name."""
        found = self.outcome.pairs("model")
        cached = (each for each in self.record.models if found.get(each.folder))
        return [HubRepository.model_validate(each.model_dump() | {"commit": found[each.folder]}) for each in cached]

    @property
    def variables(self) -> dict[str, str]:
        """Return the variables that were set on purpose, and those of the shell's that are known to change results."""
        return self.outcome.pairs("variable") | self.record.env

    @property
    def hardware(self) -> dict[str, str]:
        facts = {name: self.outcome.last(name) for name in ("node", "cpu", "gpu", "driver", "cores")}
        return facts | {"threads": self.variables.get("OMP_NUM_THREADS") or facts["cores"]}

    def require_replayable(self) -> None:
        if self.outcome.last("script"):
            message = f"a program submitted run {self.id} from inside an image, with a script that is not recorded"
            raise InputError(message, "to make a result that can be replayed, start it with `torchkiln submit`")
        if not self.outcome.has_outputs:
            how = "has not started" if self.outcome.state == NOT_STARTED else "has not ended, or was killed outright"
            message = f"run {self.id} {how}, so its outputs are not recorded"
            raise InputError(message, "`torchkiln jobs` shows the state of a job")

    def place_of(self, path: str) -> str:
        """Return an absolute path of the run's as a record writes it."""
        try:
            return plain_path(os.path.normpath(f"{os.path.normpath(path)}/".removeprefix(f"{self.record.root}/")))
        except ValueError as error:
            raise InputError(f"{self.store.outcome_path(self.id)} is damaged: {error}", _RESTORE) from error
