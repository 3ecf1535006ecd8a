"""Planning the locks that a request names."""

from dataclasses import replace

from torchkiln.cluster.compatibility import best_flavors, find_placement
from torchkiln.errors import UsageError
from torchkiln.lock.plan import LockPlan, plan_lock
from torchkiln.project import Project
from torchkiln.request import LockRequest


def plan_locks(project: Project, request: LockRequest) -> list[LockPlan]:
    """Plan every flavor's lock, so that bad input is refused before any work starts."""
    given = request.flavor or project.settings.flavor
    names = list(dict.fromkeys(each.strip().lower() for each in given.split(",") if each.strip()))
    if request.name and len(names) > 1:
        raise UsageError("--name takes one flavor at a time", "run the command once for each")
    by_site = request.site or "auto" in names
    suitable = best_flavors(find_placement(project, request.site, request.gpu_type)) if by_site else []
    return [plan_lock(project, replace(request, flavor=name), suitable) for name in names or [""]]
