"""Where a replay finds what a record only names: in the project, or in an archive."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from torchkiln.cluster.models import HubRepository, hub_cache
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.runs import code
from torchkiln.runs.builds import image_of
from torchkiln.runs.digests import combined, file_digests, parse_listing
from torchkiln.runs.store import Run
from torchkiln.runtime.run_spec import Extras
from torchkiln.system.errors import InputError

_MOST_NAMED = 3


@dataclass(frozen=True)
class Source(ABC):
    project: Project
    run: Run

    @abstractmethod
    def write_code(self, folder: Path) -> list[str]:
        """Write the run's code into a new folder, and return a sentence for each thing that could not be restored."""

    @abstractmethod
    def image(self) -> Image: ...

    @abstractmethod
    def extras(self) -> Extras | None:
        """Return the packages that --with added to the run."""

    @abstractmethod
    def hub(self) -> Path:
        """Return a Hugging Face cache that has the run's models."""

    @abstractmethod
    def original(self, place: str) -> Path | None:
        """Return a file with the content that the run wrote to a place, if one is left."""

    def input_path(self, place: str) -> Path:
        return self.project.root / place

    def checked_inputs(self, restored_code: Path) -> dict[str, Path]:
        """Return where each input is now. One that is not as the run found it is refused."""
        found = {}
        for place, digest in self.run.inputs.items():
            if not digest:
                continue  # it did not exist for the run either
            path = next((p for p in (self.input_path(place), restored_code / place) if p.exists()), None)
            if not path:
                raise InputError(f"the input {place} is missing", f"put it at {self.project.root / place}")
            if combined(now := file_digests(self.project, path)) != digest:
                message = f"the input {place} has changed since run {self.run.id}{self._what_changed(digest, now)}"
                raise InputError(message, "put back what the run read, or start a new run with the new data")
            found[place] = path
        return found

    def _what_changed(self, digest: str, now: dict[str, str]) -> str:
        if "" in now or not self.run.store.object_path(digest).exists():
            return ""
        then = parse_listing(self.run.store.get(digest))
        names = sorted(name for name in then.keys() | now.keys() if then.get(name) != now.get(name))
        how = [f"{n} {'is new' if n not in then else 'differs' if n in now else 'is gone'}" for n in names]
        more = f", and {len(how) - _MOST_NAMED} more" if len(how) > _MOST_NAMED else ""
        return f": {', '.join(how[:_MOST_NAMED])}{more}"


@dataclass(frozen=True)
class InProject(Source):
    moved: dict[str, Path] = field(default_factory=dict)
    """The user has named these files, which are outputs of the run's, by their digests."""

    def write_code(self, folder: Path) -> list[str]:
        gaps = code.write_code(self.project, self.run, folder)
        return gaps + code.add_withheld_files(self.project, self.run, folder)

    def image(self) -> Image:
        return image_of(self.project, self.run)

    def extras(self) -> Extras | None:
        if not (recorded := self.run.record.extras):
            return None
        from torchkiln.runtime.extras import install_extras  # slow to import

        extras = install_extras(self.project, self.image(), [f"{each.name}=={each.version}" for each in recorded])
        for package in (package for package in recorded if package not in extras.packages):
            message = f"the run had {package.file} from --with, and the index now gives another file"
            raise InputError(message, "use the index that the run used")
        return extras

    def hub(self) -> Path:
        hub = hub_cache(self.project)
        for repository in self.run.models:
            if not repository.files_in(hub).is_dir() or repository.unfinished_mark(hub).exists():
                self._fetch(repository)
        return hub

    def _fetch(self, repository: HubRepository) -> None:
        from torchkiln.cluster.huggingface import fetch_repository  # slow to import

        self.project.reporter.note(f"fetching {repository.name} at commit {repository.commit[:12]}")
        fetch_repository(self.project, repository)

    def original(self, place: str) -> Path | None:
        digest = self.run.outputs[place]
        path = self.moved.get(digest, self.project.root / place)
        return path if path.is_file() and combined(file_digests(self.project, path)) == digest else None
