"""The copy of the project that --include-project puts into an image."""

from collections.abc import Iterator
from pathlib import Path

from torchkiln.image.manifest import ENVIRONMENT, ProjectRecord
from torchkiln.image.project import working_copy
from torchkiln.project.model import Project
from torchkiln.spec.own_package import OwnPackage
from torchkiln.system.errors import InputError
from torchkiln.system.files import stays_inside
from torchkiln.system.text import brief


def included_project(project: Project, packages: tuple[OwnPackage, ...]) -> tuple[ProjectRecord, dict[str, bytes]]:
    """Return what the image is to record, and the content of each file by its path in the image."""
    root = project.root
    if outside := [package for package in packages if package.file.startswith("../")]:
        message = f"{outside[0].name} lies outside the project, so it cannot be included"
        raise InputError(message, "drop the -e from its line in the spec, and it is installed like any other package")
    commit = working_copy.head_commit(project)
    files = working_copy.within_limits(project, _wanted(project, packages))
    clean = working_copy.tracked_files(project) >= set(files) and not working_copy.edited_files(project)
    record = ProjectRecord(packages=packages, included=True, commit=commit, clean=clean if commit else None)
    return record, {f"{ENVIRONMENT}/project/{path.relative_to(root)}": path.read_bytes() for path in files}


def _wanted(project: Project, packages: tuple[OwnPackage, ...]) -> Iterator[Path]:
    links = []
    for path in working_copy.own_files(project, packages):
        if path.is_file() and stays_inside(path, project.root):
            yield path
        elif path.is_symlink():
            if path.exists() and (path.suffix == ".py" or any(path.glob("*.py"))):
                message = f"{project.label(path)} is a link to code, which the image would lack"
                raise InputError(message, "put a copy in place of the link, or let git ignore it")
            links.append(project.label(path))
    if links:
        project.reporter.warn(f"not included, since they are links to folders or out of the project: {brief(links)}")
