"""Whether an image's own lock may be acted on. Verifying runs that lock's Python here, and asks its servers."""

import re
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from torchkiln.conda.lockfile import ALIAS, CondaPackage, dependency_closure
from torchkiln.image.base.builtin import base_packages
from torchkiln.image.plan import BuildPlan
from torchkiln.lock.store import read_lock
from torchkiln.net.urls import redact, variables_in
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError


def require_trust(project: Project, plan: BuildPlan, label: str) -> None:
    """Refuse someone else's lock if it would read a variable, or run any Python but conda-forge's."""
    if not _is_the_projects(project, plan) and (risks := list(dict.fromkeys(_risks(plan)))):
        message = "\n".join([f"{label} was not built from a lock of this project, and verifying it would", *risks[:8]])
        raise InputError(message, "if you trust whoever made the image, add --trust")


def _is_the_projects(project: Project, plan: BuildPlan) -> bool:
    if any(_variables(package.url) for package in _base(plan)):  # the base's lock is the image's own too
        return False
    for record in project.settings.envs_dir.glob("*/lock.json"):
        with suppress(InputError):
            if read_lock(record.parent, "").texts == plan.lock.texts:
                return True
    return False


def _risks(plan: BuildPlan) -> Iterator[str]:
    lock = plan.lock
    addresses = [package.url for package in (*lock.conda, *_base(plan))]
    addresses += [url for package in lock.record.pip for url in (package.index, package.links, package.url)]
    for url in addresses:
        yield from (f"send your variable {name} to {redact(url)}" for name in _variables(url))
    for package in dependency_closure(["python"], lock.conda):
        if not re.fullmatch(rf"{re.escape(ALIAS)}/conda-forge/[\w-]+/[\w.+!-]+", unquote(package.url)):
            yield f"run {package.name} from {redact(package.url)} on this machine"


def _base(plan: BuildPlan) -> tuple[CondaPackage, ...]:
    return base_packages(plan.shipped, compiler=plan.compiler) if plan.builtin_base else ()


def _variables(url: str) -> list[str]:
    """Return the variables in an address, except the channels' host, which is the caller's own choice."""
    return variables_in(url.removeprefix(f"{ALIAS}/"))
