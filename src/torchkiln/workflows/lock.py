"""Planning the locks that a request names."""

from dataclasses import replace

from torchkiln.catalog.platforms import find_platform
from torchkiln.cluster.compatibility import find_placement
from torchkiln.lock import store
from torchkiln.lock.plan import LockPlan, plan_lock, platform_of
from torchkiln.lock.torch.advice import conflict_error
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest
from torchkiln.project.sites import find_site, target_platform
from torchkiln.spec.imports import third_party_imports
from torchkiln.spec.install_lines import read_install_hints
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import NotLocked, UsageError
from torchkiln.system.text import brief


def plan_locks(project: Project, request: LockRequest, *, frozen: bool = False) -> list[LockPlan]:
    """Plan every flavor's lock, so that bad input is refused before any work starts."""
    given = request.flavor or project.settings.flavor
    names = list(dict.fromkeys(each.strip().lower() for each in given.split(",") if each.strip()))
    if request.name and len(names) > 1:
        raise UsageError("--name takes one flavor at a time", "run the command once for each")
    asked = request.platform or project.settings.platform
    site = find_site(project, request.site)  # which refuses an unknown one
    if (
        request.upgrade_package
        and not (names or request.name)
        and (locked := store.lock_names(project.settings.envs_dir))
    ):
        own = [name for name in locked if not asked or platform_of(project, name) == find_platform(asked)]
        return _plans_with_the_package(project, request, own or locked)
    platform = target_platform(project, site, request.platform)
    if not request.platform and (named := platform_of(project, request.name)).suffix:
        platform = named
    request = replace(request, platform=platform.name)
    has_named_lock = request.name and store.has_lock(project.settings.envs_dir / platform.suffixed(request.name))
    plans = [
        _plan(project, replace(request, flavor=name), frozen) for name in names or ["" if has_named_lock else "auto"]
    ]
    for plan in plans:
        if plan.spec and plan.flavor.is_absent:
            raise conflict_error(plan.spec, plan.flavor)
    if any(plan.needs_starter for plan in plans):
        _name_what_the_starter_lacks(project)
    return plans


def _plans_with_the_package(project: Project, request: LockRequest, locked: list[str]) -> list[LockPlan]:
    """With no flavor, --upgrade-package is meant for every lock that has the package."""
    plans, refusals = [], []
    for name in locked:
        try:
            plans.append(plan_lock(project, replace(request, name=name)))
        except NotLocked as error:
            refusals.append(error)
    if not plans:
        raise refusals[0]
    return plans


def _plan(project: Project, request: LockRequest, frozen: bool) -> LockPlan:
    if request.flavor != "auto":
        return plan_lock(project, request)
    from torchkiln.cluster.host_gpus import gpus_at_hand  # slow to import
    from torchkiln.lock.auto.plan import plan_automatic_lock

    gpus = gpus_at_hand(find_placement(project, request.site, request.gpu_type, request.platform))
    return plan_automatic_lock(project, request, gpus, frozen=frozen)


def _name_what_the_starter_lacks(project: Project) -> None:
    has = store.read_lock(STARTER / "cu121", "the starter").versions
    if pins := [str(pin) for pin in read_install_hints(project.root, project.root).pins if any(pin.ranges)]:
        project.reporter.warn(f"the starter does not follow {', '.join(pins)}; a requirements.txt would be followed")
    lacking = [each for each in third_party_imports(project) if each.package.lower() not in has]
    if lacking:
        listed = brief([f"{each.module} ({each.origin}; from {each.package})" for each in lacking], 20)
        project.reporter.warn(f"no dependency file was found, and the code imports what the starter lacks: {listed}")
