"""Keeping secrets out of an archive, with the scan that keeps them out of a record."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from torchkiln.image.manifest import ENVIRONMENT
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.runs.masking import Secrets, find_secrets, secrets_named_in
from torchkiln.runs.store import Run
from torchkiln.system.errors import InputError
from torchkiln.system.files import read_chunks


@dataclass(frozen=True)
class Screen:
    """The scan for one run's files. Each file comes with the name that the user knows it by."""

    project: Project
    run: Run
    secrets: Secrets

    @classmethod
    def of(cls, project: Project, run: Run) -> "Screen":
        """Return a scan for today's secrets, and for those that the record has only the names of."""
        named = sorted(set(secrets_named_in(run.record.to_json())))
        exported = {os.environ[name]: name for name in named if os.environ.get(name)}
        secrets = Secrets(find_secrets(project.settings.env, ()).names | exported)
        for name in (name for name in named if name not in secrets.names.values()):
            project.reporter.warn(f"run {run.id} was given a secret; export {name} to have its files searched for it")
        return cls(project, run, secrets)

    def passes(self, name: str, path: Path) -> bool:
        """Return whether a file that the archive can do without may enter it. The user is told if not."""
        if found := self.secrets.may_be_in(name, read_chunks(path)):
            self.project.reporter.warn(f"run {self.run.id}: {name} may hold a secret, so it is left out")
        return not found

    def require(self, name: str, chunks: Iterable[bytes], remedy: str) -> None:
        """Refuse the archive if a file that cannot be left out may hold a secret."""
        if self.secrets.may_be_in(name, chunks):
            raise InputError(f"{name} may hold a secret, so run {self.run.id} is not archived", remedy)

    def require_of_the_image(self, image: Image) -> None:
        """Scan the copy of the project that --include-project has put into an image."""
        if not (image.manifest and image.manifest.project and image.manifest.project.included):
            return
        folder, remedy = f"{ENVIRONMENT}/project", "take it out of the project, build again, and record a new run"
        with self.project.cache.scratch() as work:
            for file in image.some_files(self.project, work, [folder]):
                if file.size and file.path.startswith(f"{folder}/"):
                    self.require(f"the image's /{file.path}", file.chunks(), remedy)
