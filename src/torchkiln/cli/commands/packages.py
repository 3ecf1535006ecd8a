"""The commands `add`, `remove`, `why` and `diff`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchkiln.cli.command import command
from torchkiln.cli.terminal import show_json, show_result
from torchkiln.project.model import Project
from torchkiln.system.errors import UsageError
from torchkiln.system.text import brief

if TYPE_CHECKING:
    from torchkiln.workflows.packages import PackageEdit

_SPEC = "The file to edit, where the project has several."
_GROUP = "Edit this dependency group, such as dev, and not the main list."


@command(
    "requirement",
    requirement="A package, as pip writes it or, with --conda, as conda does.",
    conda="Add it from conda-forge: to an environment.yml, or else to the setting conda.",
    spec=_SPEC,
    group=_GROUP,
)
def add(
    project: Project,
    requirement: Sequence[str] = (),
    conda: bool = False,
    spec: str = "",
    json: bool = False,
    dry_run: bool = False,
    group: str = "",
) -> None:
    """Add packages to the spec and refresh its locks. If they cannot be solved, nothing changes.

    torchkiln add einops 'transformers>=4.44'
    torchkiln add --conda ffmpeg
    torchkiln add --group dev pytest
    """
    from torchkiln.workflows.packages import add_packages

    if not requirement:
        raise UsageError("which packages?", "name them, as in: torchkiln add einops")
    _show_edit(project, add_packages(project, requirement, spec, group, conda=conda, dry_run=dry_run), json, dry_run)


@command("package", package="A package's name.", conda="Remove it only from the conda side.", spec=_SPEC, group=_GROUP)
def remove(
    project: Project,
    package: Sequence[str] = (),
    conda: bool = False,
    spec: str = "",
    json: bool = False,
    dry_run: bool = False,
    group: str = "",
) -> None:
    """Remove packages from the spec and refresh its locks.

    torchkiln remove einops
    """
    from torchkiln.workflows.packages import remove_packages

    if not package:
        raise UsageError("which packages?", "name them, as in: torchkiln remove einops")
    _show_edit(project, remove_packages(project, package, spec, group, conda=conda, dry_run=dry_run), json, dry_run)


@command(
    "package",
    package="A package's name.",
    flavor="The lock to ask, by its name. The default is that of the setting image or flavor, or else every lock.",
    name="The same, for a lock that was made with --name.",
)
def why(project: Project, package: str, flavor: str = "", name: str = "", json: bool = False) -> None:
    """Show the chains from your own lines to a package. It needs no network.

    torchkiln why sympy
    """
    from torchkiln.cli.views.packages import answer_facts, answer_text
    from torchkiln.workflows.why import explain

    answers = list(explain(project, package, name or flavor))
    show_result(json, {"locks": list(map(answer_facts, answers))}, "\n".join(map(answer_text, answers)))


@command("a", "b", a="An image's name or path, NAME~1 for the build before, or a lock's folder.", b="The same.")
def diff(project: Project, a: str, b: str, json: bool = False) -> None:
    """Show the packages, versions, sizes and options that differ between two images or locks.

    torchkiln diff cpu~1 cpu
    torchkiln diff envs/cu118 envs/cu121
    """
    from torchkiln.cli.views.packages import show_difference
    from torchkiln.workflows.diff import compare_contents

    difference = compare_contents(project, a, b)
    if json:
        show_json(difference.model_dump(mode="json"))
    else:
        show_difference(difference)


def _show_edit(project: Project, edit: "PackageEdit", json: bool, dry_run: bool) -> None:
    from torchkiln.catalog.flavors import FLAVORS

    locks = [{"name": name, "changes": changes} for name, changes in edit.locks.items()]
    facts = {"edits": edit.edits, "files": list(map(project.label, edit.files)), "locks": locks, "dry_run": dry_run}
    lines = [f"lock {name}: {brief(changes, 20) or 'no package changes'}" for name, changes in edit.locks.items()]
    show_result(json, facts, "\n".join([*edit.edits, *lines]))
    if dry_run:
        project.reporter.note("this was a dry run, so nothing was written")
        return
    for name in (name for name, changes in edit.locks.items() if changes):
        project.reporter.note(
            f"to bring the image up to date: torchkiln build --{'flavor' if name in FLAVORS else 'name'} {name}"
        )
