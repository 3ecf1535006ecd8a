"""Planning the locks that a request names."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from torchkiln.catalog.platforms import find_platform
from torchkiln.cluster.compatibility import Placement, find_placement
from torchkiln.lock import store
from torchkiln.lock.auto.cutoff_date import date_of_old_code
from torchkiln.lock.auto.plan import plan_automatic_lock, plan_named_lock
from torchkiln.lock.model import Lock
from torchkiln.lock.plan import LockPlan, ResolvedRequest, plan_lock, platform_of, resolve_request
from torchkiln.lock.torch.advice import conflict_error
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest
from torchkiln.spec.discovery import BLANK_SPEC, STARTER_SPEC, find_spec, is_starter, refuse_starter_beside_a_spec
from torchkiln.spec.inferred.additions import find_additions, is_met, unmet_imports
from torchkiln.spec.inferred.hints import read_install_hints
from torchkiln.system.assets import STARTER, is_torchkilns_own_clone
from torchkiln.system.errors import NotLocked, UsageError
from torchkiln.system.text import brief

_MOST_NAMED = 20


def plan_locks(
    project: Project, request: LockRequest, *, frozen: bool = False, place: Placement | None = None
) -> list[LockPlan]:
    """Plan every flavor's lock, so that bad input is refused before any work starts.

    `place` is the request's site, if the caller has looked it up already.
    """
    given = request.flavor or project.settings.flavor
    names = list(dict.fromkeys(each.strip().lower() for each in given.split(",") if each.strip()))
    if request.name and len(names) > 1:
        raise UsageError("--name takes one flavor at a time", "run the command once for each")
    asked = request.platform or project.settings.platform
    place = place or find_placement(project, request.site, request.gpu_type, request.platform)
    locked = store.lock_names(project.settings.envs_dir)
    if request.upgrade_package and locked and not (names or request.name):
        own = [name for name in locked if not asked or platform_of(project, name) == find_platform(asked)]
        return _plans_with_the_package(project, request, own or locked)
    if not request.platform and (named := platform_of(project, request.name)).suffix:
        place = replace(place, platform=named)
    resolved = resolve_request(project, request, place.platform)
    if not (frozen or locked or request.spec or find_spec(project, None)) and _needs_other_versions(project):
        resolved = replace(resolved, starter=BLANK_SPEC)
    names = names or ["" if request.name and place.platform.suffixed(request.name) in locked else "auto"]
    plans = [_plan(project, resolved, name, place, frozen) for name in names]
    for plan in plans:
        if plan.spec and plan.flavor.is_absent:
            raise conflict_error(plan.spec, plan.flavor)
        if plan.spec and not (frozen or request.spec or plan.needs_starter) and is_starter(plan.spec.files[0]):
            refuse_starter_beside_a_spec(project, plan.spec.files)
    return plans if frozen else [_beyond_the_starter(project, plan) for plan in plans]


def _plans_with_the_package(project: Project, request: LockRequest, locked: list[str]) -> list[LockPlan]:
    """Return a plan for every lock that has the package, which is what --upgrade-package means with no flavor."""
    plans, refusals = [], []
    for name in locked:
        try:
            plans.append(plan_lock(project, replace(request, name=name)))
        except NotLocked as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    return plans


def _plan(project: Project, request: ResolvedRequest, flavor: str, place: Placement, frozen: bool) -> LockPlan:
    if flavor != "auto":
        return plan_named_lock(project, request, flavor, frozen=frozen)
    from torchkiln.cluster.host_gpus import gpus_at_hand  # slow to import

    return plan_automatic_lock(project, request, gpus_at_hand(place), frozen=frozen)


def _needs_other_versions(project: Project) -> bool:
    """Return whether the project's code is too old for the usual starter, or its README names a torch."""
    if not project.settings.infer or is_torchkilns_own_clone(project.root):
        return False
    pins = read_install_hints(project.root, project.root).pins
    return any(pin.name == "torch" and any(pin.ranges) for pin in pins) or bool(date_of_old_code(project))


def _beyond_the_starter(project: Project, plan: LockPlan) -> LockPlan:
    """Return the plan with the starter's own lock marked as stale, if that lacks something that the project needs."""
    if plan.needs_starter and plan.spec and plan.spec.files[0] == STARTER_SPEC:
        additions, _ = find_additions(project, plan.spec)
        has = (plan.existing or store.read_lock(STARTER / "cpu", "the starter")).versions
        if lacking := [each.name for each in additions if not is_met(each, has)]:
            reason = f"no dependency file was found, and the starter lacks {brief(lacking)}"
            return replace(plan, stale_reason=reason, outgrows_starter=True)
    return plan


def name_unmet_imports(project: Project, locks: Sequence[Lock]) -> None:
    """Warn of what the code imports and none of the locks is known to have."""
    versions = {name: version for lock in locks for name, version in lock.versions.items()}
    if unmet := unmet_imports(project, versions) if locks else []:
        listed = brief([f"{each.module} ({each.origin})" for each in unmet], _MOST_NAMED)
        command = shlex.join(["torchkiln", "add", *dict.fromkeys(each.package for each in unmet[:_MOST_NAMED])])
        project.reporter.warn(
            f"the code imports modules that no locked package is known to have: {listed}\n"
            f"check that these are the packages' names, and then run: {command}"
        )
