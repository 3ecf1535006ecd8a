"""Keeping the answer of a `build` that has nothing to do, so that the next one says it without loading torchkiln."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.project.request import BuildRequest
from torchkiln.project.root import root_markers
from torchkiln.project.settings import FILE_NAME
from torchkiln.runtime import quick_start
from torchkiln.system.errors import KilnError
from torchkiln.system.files import write_private
from torchkiln.system.reporter import RecordingReporter, Reporter
from torchkiln.system.watching import state_of, watch, watching
from torchkiln.workflows.build import BuildResult, Builds, check_plans, plan_builds, run_builds


def cache_idle_build(
    project: Project, request: BuildRequest, words: Sequence[str], summarize: Callable[[BuildResult], str]
) -> None:
    """Go through a finished build again, and keep what it says with every file that it reads."""
    if not request.no_check or request.include_project or request.lock.upgrade or request.lock.upgrade_package:
        return
    recorder, root, settings = RecordingReporter(Reporter()), project.root, project.settings
    with suppress(KilnError, OSError), watching() as states:
        watch(root / FILE_NAME, root / ".git", root / ".git/refs/tags", *root_markers(project.cwd), *os.get_exec_path())
        builds = plan_builds(replace(project, reporter=recorder), request)
        if not _depends_only_on_files(builds):
            return
        check_plans(builds)
        results = list(run_builds(builds))
        printed = "".join(map(summarize, results))
        if any(each.plan.project for each in results) and not (root / ".git").is_dir():
            return  # the version of the project's own package may come from a tag of a repository further up
        watch(settings.results_dir, *(path for each in results for path in (each.plan.path, each.image.path)))
        # A new file changes its folder, so what was looked for in vain is covered too.
        watch(*{Path(path).parent for path in states if Path(path).parent.is_relative_to(root)})
        # Even an idle build writes the short name again.
        states |= {path: state_of(path) for path in states if Path(path).is_relative_to(settings.out_dir)}
        deciding = {path: state for path, state in states.items() if not Path(path).is_relative_to(settings.cache)}
        if all(result.reused for result in results):
            path, entry = quick_start.answer_for(words, printed, states=deciding, notices=recorder.lines)
            write_private(Path(path), entry)


def _depends_only_on_files(builds: Builds) -> bool:
    """Return whether no registry, daemon or compiler has a say in what is built."""
    for plan in builds.lock_plans:
        if not plan.existing or plan.stale_reason or plan.existing.sources or builds.bases[plan.name]:
            return False
    return builds.output.is_one_file
