"""The fresh folder of a replay, and the mounts that put it in the place of the original.

project/    The recorded code. The program sees it at the path that the project had.
outside/    Outputs that lay outside the project, each under its whole path.
record/     The replay's own record.

Every other folder that torchkiln mounts is read-only, except for caches.
"""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln.cluster.endings import RECORDS
from torchkiln.project.model import Project
from torchkiln.runs.catalog import run_ids
from torchkiln.runs.code import remove_links_towards
from torchkiln.runs.recording import REPLAYS
from torchkiln.runs.store import Run, Store
from torchkiln.runtime.mounts import can_mount, path_variables
from torchkiln.runtime.run_spec import Mount, RunSpec
from torchkiln.system.files import BUILD_FILES, ignore_in_git, remove_tree, write_atomic


@dataclass(frozen=True)
class Workspace:
    folder: Path

    @classmethod
    def create(cls, project: Project, run: Run) -> "Workspace":
        ignore_in_git(project.settings.out_dir, BUILD_FILES)
        for number in itertools.count(1):
            with suppress(FileExistsError):
                (folder := project.settings.out_dir / REPLAYS / f"{run.id}-{number}").mkdir(parents=True)
                break
        return cls(folder)

    @classmethod
    def earlier_ones(cls, project: Project, run: str) -> list["Workspace"]:
        return [cls(folder) for folder in (project.settings.out_dir / REPLAYS).glob(f"{run}-*")]

    @property
    def code(self) -> Path:
        return self.folder / "project"

    @property
    def store(self) -> Store:
        return Store(self.folder / "record")

    @property
    def replay(self) -> Run | None:
        """Return the replay's own run, if it has been recorded."""
        return next(map(self.store.load, run_ids(self.store.folder)), None)

    def path_of(self, place: str) -> Path:
        """Return where the replay keeps what the run had at a place."""
        return self.folder / f"outside{place}" if place.startswith("/") else self.code / place

    def outputs(self) -> dict[str, str]:
        """Return the digest of each file that the replay wrote, by the place that it stands for."""
        if not (replay := self.replay):
            return {}
        outside = f"{Path(replay.record.root).parent}/outside"
        return {place.removeprefix(outside): digest for place, digest in replay.outputs.items()}

    def make_folders(self, run: Run) -> None:
        """Make the folders that the run found in and around its outputs, and the one that it started in."""
        around = (str(Path(place).parent) for place in run.record.writes)
        folders = (run.record.workdir, *around, *run.folders_at_the_start)
        for place in (place for place in (*run.record.writes, *run.inputs, *folders) if not place.startswith("/")):
            remove_links_towards(self.code, place)  # it may lead to the originals
        for place in folders:
            self.path_of(place).mkdir(parents=True, exist_ok=True)

    def in_place_of_the_original(
        self, project: Project, run: Run, spec: RunSpec, inputs: Mapping[str, Path], hub: Path
    ) -> RunSpec:
        """Return a spec in which this folder takes the place of the run's."""
        root = Path(run.record.root)
        places = [Mount(source=str(self.code), target=str(root))]
        for folder in _folders_of_outside_outputs(run):
            self.path_of(folder).mkdir(parents=True, exist_ok=True)
            places.append(Mount(source=str(self.path_of(folder)), target=folder))
        for place, path in inputs.items():
            places.append(Mount(source=os.path.realpath(path), target=str(root / place), read_only=True))
        asked = [mount.model_copy(update={"read_only": True}) for mount in spec.mounts if mount.required]
        binds = [each for bind in run.record.binds for each in self._through_a_bind(project, run, bind, places)]
        mounts = [*_surroundings(project, spec), *binds, *asked, *places, *self._models(run, hub)]
        if spec.way == "job":  # its supervisor talks to the batch shell there
            mounts.append(Mount(source=str(project.settings.logs_dir / RECORDS)))
        last_at_each_target = {mount.target or mount.source: mount for mount in mounts}
        caches = {"TRITON_CACHE_DIR": "triton", "TORCH_EXTENSIONS_DIR": "extensions"} if spec.way == "run" else {}
        return spec.changed(
            mounts=tuple(last_at_each_target.values()),
            data=tuple(
                Mount(source=os.path.realpath(inputs[place]), target=folder, read_only=True, required=True)
                for folder, place in run.record.data.items()
                if place in inputs
            ),
            workdir="/",
            inner_workdir=str(root / run.record.workdir),
            project=str(root) if spec.project else "",
            site_env={name: str(Path.home() / ".cache" / folder) for name, folder in caches.items()} | spec.site_env,
        )

    def _through_a_bind(self, project: Project, run: Run, bind: Mount, places: Sequence[Mount]) -> Iterator[Mount]:
        """Yield a recorded bind, and then whatever the replay has replaced in it, at the paths that the bind gives."""
        source, target, place = Path(bind.source), Path(bind.target or bind.source), run.place_of(bind.source)
        if place == "." or any(map(Path(place).is_relative_to, run.record.writes)):
            self.path_of(place).mkdir(parents=True, exist_ok=True)
            yield Mount(source=str(self.path_of(place)), target=str(target))
        else:
            yield Mount(source=str(project.root / place), target=str(target), read_only=True)
            for output in (each for each in run.record.writes if Path(each).is_relative_to(place)):
                folder = output if output in run.folders_at_the_start else str(Path(output).parent)
                yield Mount(source=str(self.path_of(folder)), target=str(target / Path(folder).relative_to(place)))
        for mount in (each for each in places if Path(each.target).is_relative_to(source)):
            yield mount.model_copy(update={"target": str(target / Path(mount.target).relative_to(source))})

    def _models(self, run: Run, hub: Path) -> Iterator[Mount]:
        """Yield the cache, and for each model a file that makes its name stand for the recorded commit."""
        if run.models:
            yield Mount(source=str(hub))
        for each in run.models:
            if not each.commit_served_by(hub):
                write_atomic(each.main_in(hub), each.commit)
            write_atomic(ref := self.folder / "models" / each.folder, each.commit)
            yield Mount(source=str(ref), target=str(each.main_in(hub)), read_only=True)

    def remove(self) -> None:
        remove_tree(self.folder)


@contextmanager
def mount_points(spec: RunSpec) -> Iterator[None]:
    """Provide each mount's target while the block lasts. A runtime cannot make one in a folder that is read-only."""
    sources = {Path("/tmp"): Path("/tmp")} | {Path(m.target or m.source): Path(m.source) for m in spec.mounts}
    made = []
    for target, source in sorted([*sources.items(), *((Path(pack.target), Path("/")) for pack in spec.data)]):
        outer = next((folder for folder in target.parents if folder in sources and sources[folder].exists()), None)
        if outer and source.exists():
            point = sources[outer] / target.relative_to(outer)
            with suppress(OSError):
                for step in (each for each in reversed([point, *point.parents]) if not os.path.lexists(each)):
                    step.touch() if step == point and source.is_file() else step.mkdir()
                    made.append(step)
    yield  # a job that outlives an interruption still needs them
    for path in reversed(made):
        with suppress(OSError):
            path.unlink() if path.is_file() and not path.stat().st_size else path.rmdir()


def _folders_of_outside_outputs(run: Run) -> Iterator[str]:
    """Yield the folders to replace. A program makes a new output, and renames a file, in the folder around it."""
    for place in (place for place in run.record.writes if place.startswith("/")):
        around = str(Path(place).parent)
        yield around if can_mount(around) and place not in run.folders_at_the_start else place


def _surroundings(project: Project, spec: RunSpec) -> Iterator[Mount]:
    """Yield what any run would see, read-only. The program may write to outputs there that nobody declared."""
    home, variables = Path.home(), path_variables(os.environ)
    scratch = [path for name, path in variables.items() if "SCRATCH" in name and "TMP" not in name]
    yield from (Mount(source=folder, read_only=True) for folder in (str(home), *scratch) if can_mount(folder))
    with suppress(OSError):
        (home / ".cache").mkdir(exist_ok=True)
    yield Mount(source=str(home / ".cache"))
    for mount in (mount for mount in spec.mounts if not mount.required):
        if mount.on_node or not Path(mount.source).is_relative_to(project.root) or mount.source == str(project.root):
            yield mount if mount.on_node else mount.model_copy(update={"read_only": True})
    yield Mount(source=str(project.settings.models_dir))
