"""Planning the locks that a request names."""

from dataclasses import replace

from torchkiln.catalog.platforms import find_platform
from torchkiln.cluster.compatibility import Placement, find_placement
from torchkiln.lock import store
from torchkiln.lock.plan import LockPlan, ResolvedRequest, plan_flavor, plan_lock, platform_of, resolve_request
from torchkiln.lock.torch.advice import conflict_error
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest
from torchkiln.spec.discovery import is_starter, refuse_starter_beside_a_spec
from torchkiln.spec.imports import third_party_imports
from torchkiln.spec.install_lines import read_install_hints
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import NotLocked, UsageError
from torchkiln.system.text import brief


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
    names = names or ["" if request.name and place.platform.suffixed(request.name) in locked else "auto"]
    plans = [_plan(project, resolved, name, place, frozen) for name in names]
    for plan in plans:
        if plan.spec and plan.flavor.is_absent:
            raise conflict_error(plan.spec, plan.flavor)
        if plan.spec and not (frozen or request.spec or plan.needs_starter) and is_starter(plan.spec.files[0]):
            refuse_starter_beside_a_spec(project, plan.spec.files)
    if any(plan.needs_starter for plan in plans):
        _name_what_the_starter_lacks(project)
    return plans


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
        return plan_flavor(project, request, flavor)
    from torchkiln.cluster.host_gpus import gpus_at_hand  # slow to import
    from torchkiln.lock.auto.plan import plan_automatic_lock

    return plan_automatic_lock(project, request, gpus_at_hand(place), frozen=frozen)


def _name_what_the_starter_lacks(project: Project) -> None:
    has = store.read_lock(STARTER / "cu121", "the starter").versions
    if pins := [str(pin) for pin in read_install_hints(project.root, project.root).pins if any(pin.ranges)]:
        project.reporter.warn(f"the starter does not follow {', '.join(pins)}; a requirements.txt would be followed")
    lacking = [each for each in third_party_imports(project) if each.package.lower() not in has]
    if lacking:
        listed = brief([f"{each.module} ({each.origin}; from {each.package})" for each in lacking], 20)
        project.reporter.warn(f"no dependency file was found, and the code imports what the starter lacks: {listed}")
