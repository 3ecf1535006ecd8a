"""Converting a Dockerfile, with our own engine or with spython's."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from torchkiln.dockerfile.build_args import SECRET_PREFIX
from torchkiln.dockerfile.context import Context, read_context
from torchkiln.dockerfile.emit import emit
from torchkiln.dockerfile.syntax import parse_dockerfile
from torchkiln.dockerfile.translate import Resolve, Translation
from torchkiln.net.registry import Reference, describe
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError, ToolFailed, Unavailable
from torchkiln.system.text import read_text

ENGINES = ("torchkiln", "spython")


@dataclass(frozen=True)
class Converted:
    definition: str
    warnings: tuple[str, ...]
    context: Context
    sources: tuple[str, ...]
    """It copies these paths from the context."""
    secrets: dict[str, str]
    """It leaves out these values of build arguments, and reads them from these variables when it is built."""
    doubt: str = ""
    """If another folder fits as well as the context, this says so."""


def convert_text(
    text: str, label: str, context: Context, resolve: Resolve, build_args: Mapping[str, str], target: str = ""
) -> Converted:
    translation = Translation(parse_dockerfile(text, label), context, build_args, resolve)
    translation.run(target, label)
    if forks := translation.forks():
        translation = Translation(translation.dockerfile, context, build_args, resolve, forks)
        translation.run(target, label)
    stages = translation.needed.values()
    return Converted(
        definition=emit(stages, context, label),
        warnings=tuple(dict.fromkeys(warning for stage in stages for warning in stage.warnings)),
        context=context,
        sources=tuple(dict.fromkeys(source for stage in stages for source in stage.sources)),
        secrets={SECRET_PREFIX + name: build_args[name] for stage in stages for name in sorted(stage.secrets)},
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
    """Convert a file. The default context is the folder, at or above it, that has most of what it copies."""
    label = project.label(dockerfile)
    text, resolve = read_text(dockerfile, label, verbatim=True), cache(resolve)
    if context and not context.is_dir():
        raise InputError(f"the context {project.label(context)} is not a folder", "check the path")
    outcomes = []
    for folder in [context] if context else _possible_contexts(project, dockerfile):
        ours = [str(path.relative_to(folder)) for path in also_ignored if path.is_relative_to(folder)]
        outcomes.append(convert_text(text, label, read_context(folder, dockerfile, ours), resolve, build_args, target))
    # Of the folders that fit equally well, a .dockerignore marks the context.
    lacking = [(_lacking(each), not (each.context.folder / ".dockerignore").exists()) for each in outcomes]
    best, *rivals = (outcome for outcome, count in zip(outcomes, lacking, strict=True) if count == min(lacking))
    likely = (project.cwd, dockerfile.parent.resolve())
    if best.sources and (rival := next((each for each in rivals if each.context.folder in likely), None)):
        chosen, other = (project.label(each.context.folder) for each in (best, rival))
        return replace(best, doubt=f"the context of {label} may be {chosen} or {other}")
    return best


def _possible_contexts(project: Project, dockerfile: Path) -> list[Path]:
    """Return the folders that may be the context, likeliest first. docker/Dockerfile is usually built from the top."""
    folder = dockerfile.parent.resolve()
    above = [folder, *folder.parents]
    top = next((each for each in above if (each / ".git").exists()), project.root if project.root in above else folder)
    within = above[: above.index(top) + 1]
    is_for_recipes = re.search(r"(?i)docker|container|deploy|\bci\b", str(folder.relative_to(top)))
    first = [project.cwd if project.cwd in within[1:] else top] if is_for_recipes else []
    return list(dict.fromkeys([*first, *within, project.cwd]))


def _lacking(outcome: Converted) -> int:
    """Count the sources that a context lacks. Nobody copies a folder that holds only Docker's own files."""
    context = outcome.context
    is_bare = all(re.search(r"(?i)docker|compose|^readme", path.name) for path in context.folder.glob("*"))
    return sum(is_bare if source == "." else not context.matches(source) for source in outcome.sources)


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
