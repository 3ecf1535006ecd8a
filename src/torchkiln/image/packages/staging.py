"""An environment while it is being put together."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln.image.manifest import PREFIX


@dataclass(frozen=True)
class Staging:
    folder: Path
    """Where its files are now."""
    prefix: Path
    """Where they will be when it runs."""
    series: str
    """Its Python, as in 3.10."""
    work: Path
    interpreter: Path | None = None
    """For a folder that holds one package, and so no Python."""

    @classmethod
    def for_image(cls, work: Path, series: str, interpreter: Path | None = None) -> "Staging":
        """One at /opt/env under `root`."""
        return cls(work / "root" / PREFIX.relative_to("/"), PREFIX, series, work, interpreter)

    @property
    def root(self) -> Path:
        """What becomes the image's /."""
        return self.work / "root"

    @property
    def python(self) -> Path:
        return self.interpreter or self.folder / "bin" / "python"

    @property
    def site_packages(self) -> Path:
        return self.folder / "lib" / f"python{self.series}" / "site-packages"
