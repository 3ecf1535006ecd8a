"""The folder that a command works in, with its settings, its cache and its ways to the network."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from torchkiln.catalog.platforms import Platform, own_platform
from torchkiln.project.settings import Settings
from torchkiln.system.cache import Cache
from torchkiln.system.limits import usable_cores
from torchkiln.system.reporter import Reporter

if TYPE_CHECKING:
    from torchkiln.net.http import Http
    from torchkiln.net.mirrors import Mirrors


@dataclass(frozen=True)
class Project:
    root: Path
    settings: Settings
    reporter: Reporter
    platform: Platform = field(default_factory=own_platform)
    """Packages and base images are looked up for this platform."""
    subfolder: Path = Path()
    """The command was typed here, below the root."""

    @property
    def cwd(self) -> Path:
        """Return the folder where a path on the command line starts."""
        return self.root / self.subfolder

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.settings.cache, self.reporter)

    # The network code loads on first use: most commands need none of it, and it is slow to import.
    @cached_property
    def mirrors(self) -> "Mirrors":
        from torchkiln.net.mirrors import find_mirrors

        return find_mirrors(os.environ)

    @cached_property
    def http(self) -> "Http":
        from torchkiln.net.http import Http

        return Http(self.mirrors)

    @cached_property
    def jobs(self) -> int:
        """Return how many cores a build may keep busy."""
        return self.settings.jobs or usable_cores(os.environ)

    def for_platform(self, platform: Platform) -> "Project":
        if platform == self.platform:
            return self
        other = replace(self, platform=platform)
        vars(other)["http"] = self.http  # which remembers the spec's credentials
        return other

    def label(self, path: Path) -> str:
        """Return a path as the user would type it here."""
        return os.path.relpath(path, self.cwd) if path.is_relative_to(self.root) else str(path)

    def relative(self, path: Path) -> str:
        """Return a path for a stored file, which holds on any machine that has the project."""
        return os.path.relpath(path, self.root)

    def place(self, path: Path) -> str:
        """Return a path for a record: from the project's folder if it lies there, and otherwise whole."""
        return self.relative(path) if path.is_relative_to(self.root) else str(path)
