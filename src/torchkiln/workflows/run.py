"""Working out a `run`, and keeping the result so that the next one starts at once."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.project.root import root_markers
from torchkiln.project.settings import FILE_NAME
from torchkiln.project.sites import find_site, load_sites
from torchkiln.runtime import quick_start
from torchkiln.runtime.describe import describe_run
from torchkiln.runtime.launch import LibraryLauncher
from torchkiln.runtime.run_spec import RunSpec
from torchkiln.system.assets import START_LIBRARY
from torchkiln.system.files import write_private
from torchkiln.system.reporter import RecordingReporter
from torchkiln.system.watching import State, watch, watching
from torchkiln.workflows.images import image_to_run


@dataclass(frozen=True)
class RunPlan:
    spec: RunSpec
    image: Image
    states: dict[str, State]
    """These are the files and folders that decided the spec."""
    notices: list[str]
    """These lines were said about the site and the image, and are to be said at each start."""


def plan_run(project: Project, image: str, requirements: Sequence[str] = ()) -> RunPlan:
    recorder = RecordingReporter(project.reporter)
    with watching() as states:
        watch(project.root / FILE_NAME, project.settings.out_dir, START_LIBRARY, *root_markers(project.cwd))
        recorded = replace(project, reporter=recorder)
        site, found = find_site(recorded), image_to_run(recorded, image)
        watch(found.path, project.cwd / image)
        spec = describe_run(project, site, found)
    return RunPlan(with_extras(project, spec, found, requirements), found, states, recorder.lines)


def with_extras(project: Project, spec: RunSpec, image: Image, requirements: Sequence[str]) -> RunSpec:
    """Return the spec with the packages of --with."""
    if not requirements:
        return spec
    from torchkiln.runtime.extras import install_extras  # slow to import

    return spec.changed(extras=install_extras(project, image, requirements))


def cache_start(project: Project, plan: RunPlan, launcher: LibraryLauncher, words: Sequence[str]) -> None:
    """Keep the command line that starts the image, for the next call of torchkiln with these arguments."""
    if any(line.startswith("warning: ") for line in plan.notices):
        return  # a person is warned of an image that is out of date, but a job must refuse it
    if plan.spec.extras:
        return  # `clean` may remove their folder
    sites, settings = load_sites(project).values(), project.root / FILE_NAME
    texts = [*words, *(bind for site in sites for bind in site.binds)]
    texts += [settings.read_text(errors="replace").replace("\0", "")] if settings.exists() else []
    names = {*re.findall(r"\$\{?(\w+)", " ".join(texts)), *(name for site in sites for name in site.variables)}
    path, entry = quick_start.entry_for(
        words, launcher.prefix(), launcher.variables, states=plan.states, names=names, notices=plan.notices
    )
    with suppress(OSError):  # the cache may be read-only here
        write_private(Path(path), entry)
