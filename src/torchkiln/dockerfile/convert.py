"""Converting a Dockerfile, with our own engine or with spython's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torchkiln.dockerfile.context import Context, read_context
from torchkiln.dockerfile.emit import emit
from torchkiln.dockerfile.syntax import parse_dockerfile
from torchkiln.dockerfile.translate import Resolve, Translation
from torchkiln.errors import ToolFailed, Unavailable
from torchkiln.net.registry import Reference, describe
from torchkiln.project import Project
from torchkiln.text import read_text

ENGINES = ("torchkiln", "spython")


@dataclass(frozen=True)
class Converted:
    definition: str
    warnings: tuple[str, ...]
    context: Context
    sources: tuple[str, ...]
    """It copies these paths from the context."""


def convert_text(
    text: str, label: str, context: Context, resolve: Resolve, build_args: Mapping[str, str], target: str = ""
) -> Converted:
    translation = Translation(parse_dockerfile(text, label), context, build_args, resolve)
    translation.run(target, label)
    stages = translation.needed.values()
    return Converted(
        definition=emit(stages, context, label),
        warnings=tuple(dict.fromkeys(warning for stage in stages for warning in stage.warnings)),
        context=context,
        sources=tuple(source for stage in stages for source in stage.sources),
    )


def convert_file(
    project: Project,
    dockerfile: Path,
    resolve: Resolve,
    *,
    build_args: Mapping[str, str],
    target: str = "",
    context: Path | None = None,
    also_ignored: Sequence[Path] = (),
) -> Converted:
    """Convert a file. The default context is its folder, or the current one if that has more of the files."""
    label = project.label(dockerfile)
    text, resolve = read_text(dockerfile, label, verbatim=True), cache(resolve)
    outcomes = []
    for folder in [context] if context else dict.fromkeys([dockerfile.parent, project.cwd]):
        ours = [str(path.relative_to(folder)) for path in also_ignored if path.is_relative_to(folder)]
        outcomes.append(convert_text(text, label, read_context(folder, dockerfile, ours), resolve, build_args, target))
    return min(outcomes, key=lambda outcome: len(outcome.warnings))


def unresolved(reference: Reference) -> tuple[Reference, None]:
    return reference, None


def look_up(project: Project, reference: Reference) -> tuple[Reference, dict[str, Any] | None]:
    """Return the image's configuration if its registry answers. A definition can do without it."""
    if reference.host == "localhost":  # Podman's name for an image that is in no registry
        return reference, None
    try:
        with project.reporter.stage(f"Looking up {reference}"):
            return reference, describe(project.http, reference, project.platform).config
    except Unavailable as error:
        project.reporter.note(error.message)
        return reference, None


def convert_with_spython(project: Project, dockerfile: Path) -> str:
    from spython.main.parse.parsers import DockerParser
    from spython.main.parse.writers import SingularityWriter

    read_text(dockerfile, project.label(dockerfile))  # for our own message if it cannot be read
    try:
        return f"{SingularityWriter(DockerParser(str(dockerfile)).recipe).convert()}\n"
    except (Exception, SystemExit) as error:  # it raises what it likes, and also exits
        raise ToolFailed("spython could not convert it", "leave out --engine", repr(error)) from error
