"""The inputs and the outputs that a user declares for a run, by flags and by settings."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.project.request import DataRequest
from torchkiln.project.settings import DATA_FLAG
from torchkiln.runtime.mounts import can_mount
from torchkiln.runtime.run_spec import Mount
from torchkiln.system.errors import InputError


@dataclass(frozen=True)
class Data:
    """The inputs and the outputs of a run, as absolute paths."""

    reads: tuple[Path, ...]
    writes: tuple[Path, ...]


def declared_data(
    project: Project, request: DataRequest, packs: Sequence[Mount], *, follows_a_job: bool = False
) -> Data:
    """Return what the flags and the settings name. A job that this one follows may still write an input."""
    reads = _paths(project, request.reads, "reads")
    writes = _paths(project, request.writes, "writes")
    for pack in packs:  # it is the input, in place of the folder that it stands for
        reads = {path: origin for path, origin in reads.items() if not path.is_relative_to(pack.target)}
        reads[through_the_project(project, Path(pack.source))] = DATA_FLAG
    for path, origin in list(reads.items()):
        label = project.label(path)
        if inner := next((each for each in writes if each.is_relative_to(path)), None):
            message = f"the output {project.label(inner)} lies in the input {label} ({origin}), which it would change"
            raise InputError(message, "name only the files or folders that the program reads and leaves as they are")
        if project.settings.runs_dir.is_relative_to(path):
            raise InputError(f"the input {label} holds the project itself ({origin})", "name its data, as in data/")
        if not (follows_a_job or os.path.exists(path)):  # noqa: PTH110
            if origin == "--reads":
                raise InputError(f"the input {label} does not exist ({origin})", "correct the path")
            project.reporter.note(f"{label} does not exist ({origin}), so it is no input of this run")
            del reads[path]
    return Data(tuple(reads), tuple(writes))


def _paths(project: Project, given: Sequence[str], name: str) -> dict[Path, str]:
    """Return the paths of a setting and of its flag, each with the place where it was written."""
    entries = [(project.root, each.text, str(each.origin)) for each in getattr(project.settings, name)]
    paths = {}
    for start, text, origin in (*entries, *((project.cwd, text, f"--{name}") for text in given)):
        if not (text and text.isprintable()):
            raise InputError(f"{text!r} is not a path ({origin})", "name a file or a folder")
        path = Path(os.path.normpath(start / (text if origin[0] == "-" else _filled_in(text))))
        path = through_the_project(project, path)
        if not can_mount(str(path)) or (project.root.is_relative_to(path) and path != project.root):
            raise InputError(f"{path} is too wide a folder to record ({origin})", "name the data's own folder")
        paths[path] = origin
    return paths


def through_the_project(project: Project, path: Path) -> Path:
    """Return a path as it starts at the project's real folder, to which the shell may have come through a link."""
    real = (Path(os.path.realpath(each), path.relative_to(each)) for each in reversed([path, *path.parents]))
    return next((each for each in real if each.is_relative_to(project.root)), path)


def _filled_in(text: str) -> str:
    return os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111
