"""What is known of a run before it starts. A record may be a stranger's, so every path and digest in it is checked."""

import os
import re
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from torchkiln.cluster.models import HubRepository
from torchkiln.cluster.script import Work
from torchkiln.runtime.run_spec import ExtraPackage, Mount, Resources
from torchkiln.system.records import Model, VerbatimRecord


def plain_path(path: str) -> str:
    """Return a path if it is in its shortest form and never climbs."""
    if path != os.path.normpath(path) or ".." in path.split("/") or re.search("^//|\0", path):
        raise ValueError(f"{path!r} is not a plain path")
    return path


def _inner_path(path: str) -> str:
    if path.startswith("/"):
        raise ValueError(f"{path!r} leaves its folder")
    return plain_path(path)


Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
Place = Annotated[str, AfterValidator(plain_path)]
"""This is a path that starts at the project's folder, or an absolute one that lies outside it."""
InnerPath = Annotated[str, AfterValidator(_inner_path)]


class Tree(VerbatimRecord):
    """A set of stored files. Runs with the same code, or with the same image, share one."""

    files: dict[InnerPath, Digest]
    executable: tuple[InnerPath, ...] = ()
    rest_in_git: bool = False
    """The commit has further files, such as data and figures, which were not stored a second time."""
    deleted: tuple[InnerPath, ...] = ()
    """The commit has these files, and the working folder did not."""
    withheld: dict[InnerPath, Digest] = Field(default_factory=dict)
    """These files hold a secret, or are too large, so only their digests were kept."""


class Code(Model):
    commit: Annotated[str, Field(pattern="^[0-9a-f]{40,64}$")] | None = None
    clean: bool | None = None
    tree: Digest | None = None
    """A project that is too large to store has none."""


class Build(Model):
    path: str
    """The image was here, as seen from the project's folder."""
    id: str = ""
    """An image that torchkiln did not build has no id."""
    tree: Digest | None = None
    """This has the image's manifest, its lock, and all else that it is built from."""
    sha256: Digest | None = None
    """Someone else's image is known by its bytes."""


class RunRecord(VerbatimRecord):
    id: Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
    created: datetime
    root: Place
    """The project's folder had this path."""
    workdir: InnerPath = "."
    command: tuple[str, ...]
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str] = Field(default_factory=dict)
    binds: tuple[Mount, ...] = ()
    data: dict[Place, Place] = Field(default_factory=dict)
    """Each of these folders showed a pack, which is one of `reads`."""
    code: Code
    image: Build
    reads: dict[Place, Digest | Literal[""]] = Field(default_factory=dict)
    """An input that an earlier job is still to write has no digest here. The outcome has it."""
    writes: tuple[Place, ...] = ()
    models: tuple[HubRepository, ...] = ()
    extras: tuple[ExtraPackage, ...] = ()
    job: str = ""
    work: Work | None = None
    request: dict[str, Any] | None = None
    """These are the options of `submit`, as they were given."""
    resources: Resources | None = None
    """This is what those options came to, with the site's defaults."""
    replay_of: tuple[str, str] | None = None
    """A replay names the run that it repeats, and the folder that has that run's record."""
