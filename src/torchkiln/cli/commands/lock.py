"""The commands `flavors` and `lock`."""

from torchkiln.cli.command import Trait, command
from torchkiln.cli.terminal import show_json, show_result
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest


@command(all="Include the old CUDA flavors and each ROCm variant.")
def flavors(
    project: Project, all: bool = False, site: str = "", gpu_type: str = "", json: bool = False, platform: str = ""
) -> None:
    """List the flavors, with their torch releases, drivers and GPUs.

    torchkiln flavors --site lumi
    """
    from torchkiln.catalog.flavors import FLAVORS, MAIN_FLAVORS, flavors_for
    from torchkiln.cli.views import listings
    from torchkiln.cluster.compatibility import best_flavors, find_placement, flavor_incompatibility

    place = find_placement(project, site, gpu_type, platform)
    known = flavors_for(place.platform)
    rows = [
        listings.flavor_facts(project, known[name]) for name in (FLAVORS if all else MAIN_FLAVORS) if known[name].series
    ]
    best = best_flavors(place)
    if place.gpus or place.site.driver:
        for row in rows:
            reason = flavor_incompatibility(place, known[row["name"]])
            row |= {"fits": not reason, "objection": reason or None}
    if json:
        show_json(
            {
                "flavors": rows,
                "site": place.site.name,
                "platform": place.platform.name,
                "best": best[0] if best else None,
            }
        )
    else:
        listings.show_flavors(rows, place.site.title, best)


@command(traits=Trait.MAY_START_A_PROJECT, check="Change nothing, and exit with 5 if a lock is stale.")
def lock(
    project: Project, request: LockRequest, check: bool = False, json: bool = False, dry_run: bool = False
) -> None:
    """Write envs/F/: a conda lock, hashed pip requirements and lock.json.

    torchkiln lock --flavor cu121
    torchkiln lock --upgrade-package transformers
    """
    from torchkiln.lock.ensure import ensure_locks
    from torchkiln.workflows.lock import name_unmet_imports, plan_locks

    plans = plan_locks(project, request, frozen=check)
    as_they_are = [(plan, None if plan.stale_reason else plan.existing) for plan in plans]
    locks = as_they_are if dry_run and not check else ensure_locks(project, plans, frozen=check)
    name_unmet_imports(project, [found for _, found in locks if found and not check])
    reports, lines = [], []
    for plan, found in locks:
        status = ("locked" if found else "stale") if plan.stale_reason else "up to date"
        path = project.label(plan.folder)
        facts = {
            "name": plan.name,
            "flavor": plan.flavor.name,
            "platform": plan.flavor.platform.name,
            "path": path,
            "status": status,
            "reason": plan.stale_reason,
        }
        reports.append(
            facts | (found.record.model_dump(include={"variant", "source", "python", "torch"}) if found else {})
        )
        lines.append(
            f"{path} {status}: {found.describe()}" if found else f"{path} would be locked: {plan.stale_reason}"
        )
    show_result(json, {"locks": reports}, "\n".join(lines))
