"""A folder in which packages are installed, laid out as the image will be."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln.image.manifest import ENVIRONMENT


@dataclass(frozen=True)
class Staging:
    work: Path
    python: Path
    """This Python, of the lock's version, installs wheels and compiles bytecode."""

    @property
    def root(self) -> Path:
        return self.work / "root"

    @property
    def environment(self) -> Path:
        return self.root / ENVIRONMENT
