"""The command `build`."""

import sys
from functools import partial

from torchkiln.cli.command import Trait, command
from torchkiln.cli.terminal import program_name, show_json, show_result
from torchkiln.project.model import Project
from torchkiln.project.request import BuildRequest
from torchkiln.system.errors import DeviceError


@command(traits=Trait.STARTS_A_CONTAINER | Trait.MAY_START_A_PROJECT)
def build(project: Project, request: BuildRequest, json: bool = False, dry_run: bool = False) -> None:
    """Lock if needed, build out/F.sif, then check and time it.

    torchkiln build
    torchkiln build --flavor cu121 --gpu-arch a100
    """
    from torchkiln.cli.views.summary import build_facts, show_summary, summary_text
    from torchkiln.workflows.build import check_plans, describe_build, plan_builds, run_builds
    from torchkiln.workflows.idle_build import cache_idle_build

    builds = plan_builds(project, request, program_name())
    check_plans(builds)
    if dry_run:
        plans = [describe_build(builds, plan) for plan in builds.lock_plans]
        show_result(json, {"builds": plans}, "\n".join(f"would {' and '.join(plan['steps'])}" for plan in plans))
        return
    results = []
    for result in run_builds(builds):
        results.append(result)
        if not json:
            show_summary(project, result)
    if json:
        show_json({"builds": [build_facts(project, result) for result in results]})
    if failed := [result.plan.name for result in results if result.check.status == "failed"]:
        message = f"the check failed for {', '.join(failed)}, so the new build does not become the current one"
        raise DeviceError(message, "the findings in the summary say what to do; --no-check takes the build as it is")
    if not json and program_name() == "torchkiln":  # Invoke has loaded everything before it could ask the cache
        cache_idle_build(project, request, sys.argv[1:], partial(summary_text, project))
