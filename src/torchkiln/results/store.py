"""The results folder, and what a result argument means."""

import re
from pathlib import Path

from torchkiln.image.store import BUILD_NAME, build_names, current_path, local_name, open_image, reference, usual_kind
from torchkiln.project.model import Project
from torchkiln.results.model import Result
from torchkiln.system.errors import InputError, suggest
from torchkiln.system.files import RESULT_FILES, ignore_in_git, write_atomic
from torchkiln.system.records import read_record

# Tells torchkiln-bench, run by hand from the project's folder, that it may save here.
_MARKER = ".torchkiln"


def mark_results_folder(project: Project) -> None:
    marker = project.settings.results_dir / _MARKER
    if not marker.exists():
        ignore_in_git(marker.parent, RESULT_FILES)
        write_atomic(marker, "torchkiln-bench saves its results in a folder that has this file.\n")


def output_folder(project: Project, output: str) -> Path | None:
    """Return the folder that --output names, by default that of the results, or None if it names a file."""
    if not output:
        return project.settings.results_dir
    path = project.cwd / output
    return path if output.endswith("/") or path.is_dir() else None


def save_result(project: Project, result: Result, output: str = "") -> Path:
    path = project.cwd / output
    if folder := output_folder(project, output):
        label = f"{result.build.name}-{result.build.id}" if result.build else "python-unlocked"
        name = f"{label}-{result.created:%Y%m%dT%H%M%S}{result.created.microsecond // 1000:03}-{result.host.name}"
        path = folder / (re.sub(r"[^\w.-]", "_", name) + ".json")
    if not output:
        mark_results_folder(project)
    write_atomic(path, result.to_json())
    return path


def read_result(project: Project, path: Path) -> Result:
    return read_record(Result, path, project.label(path), "run `torchkiln bench` again")


def find_result(project: Project, argument: str) -> Result:
    """Return the result that a path, a build's name, or NAME~N for the Nth build before it stands for."""
    named = BUILD_NAME.fullmatch(argument)
    if (project.cwd / argument).is_file():
        return read_result(project, project.cwd / argument)
    if not named or argument.endswith(".json"):
        raise InputError(f"there is no result {argument!r}", "give a result's path, or a build's name such as cpu")
    name = local_name(project, named[1], "")
    kind, back = named[2] or usual_kind(project, name), int(named[3] or 0)
    shown = reference(name, kind)
    # Each build's newest result, in the order in which the builds were first timed.
    history: dict[str, Result | None] = {}
    for result in all_results(project, name)[0]:
        build = result.build
        if build and (build.name, build.kind) == (name, kind) and result.outranks(history.get(build.id)):
            history[build.id] = result
    if current := open_image(current_path(project, name, kind)).manifest:
        history[current.id] = history.pop(current.id, None)
    builds = list(history.values())[::-1]
    if back and back >= len(builds):
        message = f"there is no {argument}: {len(builds)} build(s) of {shown} are known"
        raise InputError(message, f"{shown}~1 is the build before the newest, once there is one")
    if not builds or not (found := builds[back]):
        known = build_names(project)
        other = suggest(shown, known) if known else "build it first, or give a result's path"
        hint = f"time it: torchkiln bench --image {shown}" if builds else other
        raise InputError(f"{shown} has no result in {project.label(project.settings.results_dir)}", hint)
    return found


def all_results(project: Project, prefix: str = "") -> tuple[list[Result], list[str]]:
    """Return the results, oldest first, and what is wrong with each file that was skipped."""
    results, skipped = [], []
    for path in sorted(project.settings.results_dir.glob(f"{prefix}*.json")):
        try:
            results.append(read_result(project, path))
        except InputError as error:
            skipped.append(error.message)
        except OSError as error:
            skipped.append(f"{project.label(path)} cannot be read: {error.strerror}")
    for reason in skipped:
        project.reporter.warn(f"skipped: {reason}")
    return sorted(results, key=lambda result: result.created), skipped
