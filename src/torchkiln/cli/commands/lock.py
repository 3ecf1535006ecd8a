"""The commands `flavors` and `lock`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import date
from typing import TYPE_CHECKING

from torchkiln.cli.command import command, one_of
from torchkiln.errors import InputError, UsageError

if TYPE_CHECKING:
    from torchkiln.lock.model import Lock
    from torchkiln.lock.plan import LockPlan
    from torchkiln.project import Project

LOCK_HELP = {
    "flavor": "cpu, cu118, cu121, rocm, auto and so on; several with commas. `flavors` lists them.",
    "spec": "An environment.yml, requirements.txt, pyproject.toml or conda-lock.yml.",
    "extra": "An extra of pyproject.toml; may be repeated.",
    "group": "A dependency group of pyproject.toml; may be repeated.",
    "name": "Takes the flavor's place in names and paths.",
    "source": "Where torch comes from: auto, pytorch, pypi or conda-forge.",
    "upgrade": "Solve afresh, with the newest versions and the best source.",
    "as_of": "Lock the pip side as it stood on this day (YYYY-MM-DD).",
}


@command(all="Include the old CUDA flavors and each ROCm variant.")
def flavors(project: Project, all: bool = False, site: str = "", gpu_type: str = "", json: bool = False) -> None:
    """List the flavors, with their torch releases, drivers and GPUs."""
    from torchkiln.cli.site_checks import find_placement
    from torchkiln.cli.terminal import show_json
    from torchkiln.cli.views import listings
    from torchkiln.cluster.compatibility import best_flavors, flavor_incompatibility
    from torchkiln.flavors import FLAVORS, MAIN_FLAVORS

    rows = [listings.flavor_facts(project, FLAVORS[name]) for name in (FLAVORS if all else MAIN_FLAVORS)]
    place = find_placement(project, site, gpu_type)
    best = best_flavors(place)
    if place.gpus or place.site.driver:
        for row in rows:
            objection = flavor_incompatibility(place, FLAVORS[row["name"]])
            row |= {"fits": not objection, "objection": objection or None}
    if json:
        show_json({"flavors": rows, "site": place.site.name, "best": best[0] if best else None})
    else:
        listings.show_flavors(rows, place.site.title, best)


@command(check="Change nothing, and exit with 5 if a lock is stale.", **LOCK_HELP)
def lock(
    project: Project,
    flavor: str = "",
    spec: str = "",
    extra: Sequence[str] = (),
    group: Sequence[str] = (),
    name: str = "",
    source: str = "",
    upgrade: bool = False,
    as_of: str = "",
    site: str = "",
    check: bool = False,
    json: bool = False,
    dry_run: bool = False,
) -> None:
    """Write envs/F/: a conda lock, hashed pip requirements and lock.json."""
    from torchkiln.cli.terminal import show, show_json
    from torchkiln.cli.views import listings
    from torchkiln.lock.ensure import ensure_locks, require_fresh

    plans = plan_locks(project, flavor, spec, extra, group, name, source, upgrade, as_of, site)
    locks: Sequence[Lock | None]
    if check:
        locks = [require_fresh(project, plan) for plan in plans]
    else:
        locks = [None if plan.reason else plan.existing for plan in plans] if dry_run else ensure_locks(project, plans)
    reports = []
    for plan, found in zip(plans, locks, strict=True):
        status = ("locked" if found else "stale") if plan.reason else "up to date"
        reports.append(listings.lock_facts(project, plan, found, status))
        if not json:
            outcome = f"{status}: {found.describe()}" if found else f"would be locked: {plan.reason}"
            show(f"{project.label(plan.folder)} {outcome}")
    if json:
        show_json({"locks": reports})


def plan_locks(
    project: Project,
    flavor: str,
    spec: str,
    extra: Sequence[str],
    group: Sequence[str],
    name: str,
    source: str,
    upgrade: bool,
    as_of: str,
    site: str = "",
    gpu_type: str = "",
) -> list[LockPlan]:
    """A plan for each flavor, so that bad input is refused before any work starts."""
    from torchkiln.lock.plan import LockRequest, plan_lock
    from torchkiln.settings import SOURCES

    given = flavor or project.settings.flavor
    names = list(dict.fromkeys(each.strip().lower() for each in given.split(",") if each.strip()))
    if name and len(names) > 1:
        raise UsageError("--name takes one flavor at a time", "run the command once for each")
    source = source and one_of("--source", source, SOURCES)
    suitable = _site_flavors(project, site, gpu_type) if site or "auto" in names else ()
    requests = [
        LockRequest(each, name, spec, tuple(extra), tuple(group), source, _day(as_of), upgrade, suitable)
        for each in names or [""]
    ]
    return [plan_lock(project, request) for request in requests]


def _site_flavors(project: Project, site: str, gpu_type: str) -> tuple[str, ...]:
    from torchkiln.cli.site_checks import find_placement
    from torchkiln.cluster.compatibility import best_flavors

    return tuple(best_flavors(find_placement(project, site, gpu_type)))


def _day(text: str) -> date | None:
    try:
        return date.fromisoformat(text) if text else None
    except ValueError as error:
        raise InputError(f"--as-of cannot be {text!r}", "write the day as YYYY-MM-DD") from error
