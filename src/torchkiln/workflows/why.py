"""Asking each of the project's locks why it has a package."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torchkiln.lock.chains import Chain, chains_to
from torchkiln.lock.model import Lock
from torchkiln.lock.plan import plan_lock
from torchkiln.lock.store import lock_names
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest
from torchkiln.project.sites import find_site, target_platform
from torchkiln.system.errors import InputError, KilnError, suggest
from torchkiln.system.reporter import Reporter


@dataclass(frozen=True)
class Answer:
    name: str
    lock: Lock
    package: str
    chains: list[Chain]


def explain(project: Project, package: str, chosen: str) -> Iterator[Answer]:
    """Yield the answer of each `chosen` lock. By default that is the one of the project's image or flavor, or all."""
    settings, known = project.settings, lock_names(project.settings.envs_dir)
    platform = target_platform(project, find_site(replace(project, reporter=Reporter())))

    def local(name: str) -> str:
        return platform.suffixed(name) if platform.suffixed(name) in known else name

    usual = [
        name for name in map(local, (settings.image.partition(":")[0], *settings.flavor.split(","))) if name in known
    ]
    names = [local(name.strip()) for name in chosen.split(",")] if chosen else usual[:1] or known
    if unknown := [name for name in names if name not in known] or ([""] if not names else []):
        hint = suggest(unknown[0], known) if known else "make one: torchkiln lock"
        raise InputError(f"there is no lock {unknown[0]}".strip(), hint)
    failures: list[KilnError] = []
    for name in names:
        plan = plan_lock(replace(project, reporter=Reporter()), LockRequest(name=name))
        assert plan.existing
        if plan.stale_reason:
            project.reporter.warn(f"{plan.existing.label} is not up to date: {plan.stale_reason}")
        try:
            found = plan.existing.find_package(package)
            yield Answer(name, plan.existing, found, chains_to(project, plan.existing, plan.spec, found))
        except KilnError as error:
            failures.append(error)
    if len(failures) == len(names):
        raise failures[0]
    for failure in failures:
        project.reporter.note(failure.message)
