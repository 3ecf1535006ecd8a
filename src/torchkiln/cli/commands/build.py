"""The command `build`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchkiln.cli.command import command, one_of
from torchkiln.cli.commands.convert import parse_build_args
from torchkiln.cli.commands.lock import LOCK_HELP, plan_locks
from torchkiln.errors import DeviceError, UsageError

if TYPE_CHECKING:
    from torchkiln.cli.views.summary import Summary
    from torchkiln.image.plan import BuildPlan
    from torchkiln.lock.plan import LockPlan
    from torchkiln.project import Project


@command(
    format="sif, docker, or env for a cluster with no container runtime.",
    base="Build on a registry image, a SIF, an archive or a Dockerfile instead of the built-in base.",
    build_arg="NAME=VALUE for an ARG of that Dockerfile; may be repeated.",
    compress="gzip, which every runtime opens, or zstd, which is quicker to decompress.",
    locked="Refuse a stale lock instead of refreshing it.",
    offline="Use only the lock and the cache.",
    no_check="Skip the checks against the site, the doctor and the benchmark.",
    **LOCK_HELP,
)
def build(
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
    gpu_type: str = "",
    format: str = "sif",
    base: str = "",
    build_arg: Sequence[str] = (),
    compress: str = "",
    locked: bool = False,
    offline: bool = False,
    no_check: bool = False,
    json: bool = False,
    dry_run: bool = False,
) -> None:
    """Lock if needed, build out/F.sif, then check and time it."""
    from torchkiln.cli.site_checks import SiteCheck, find_placement
    from torchkiln.cli.terminal import show, show_json
    from torchkiln.image import store
    from torchkiln.image.base.custom import find_base
    from torchkiln.image.plan import plan_build
    from torchkiln.lock.ensure import amend_lock, ensure_locks, require_fresh
    from torchkiln.settings import COMPRESSIONS

    kind = one_of("--format", format, store.KINDS)
    compress = one_of("--compress", compress or project.settings.compress, COMPRESSIONS)
    if upgrade and (locked or offline):
        raise UsageError("--upgrade does not go with --locked or --offline", "leave one out")
    if base and kind == "env":
        raise UsageError("a plain environment has no base", "leave out --base or --format env")
    if kind == "docker" and not dry_run:
        from torchkiln.net.docker_daemon import connect

        connect()
    lock_plans = plan_locks(project, flavor, spec, extra, group, name, source, upgrade, as_of, site, gpu_type)
    at_site = SiteCheck(
        project, find_placement(project, site, gpu_type), bool(site or project.settings.site), not no_check
    )
    for lock_plan in lock_plans:
        at_site.before_locking(lock_plan.flavor, kind, compress)
        if lock_plan.existing and not lock_plan.reason:
            at_site.of_lock(lock_plan.existing)
        store.refuse_foreign_file(project, store.current_path(project, lock_plan.name, kind))
        if locked or offline:
            require_fresh(project, lock_plan)
    at_site.warn_of_login_node()

    start = time.monotonic()
    locks = [] if dry_run else ensure_locks(project, lock_plans)
    reports, failed = [], []
    for number, lock_plan in enumerate(lock_plans):
        if dry_run:
            reports.append(_foresee(project, lock_plan, kind, compress, base))
            if not json:
                show(f"would {' and '.join(reports[-1]['steps'])}")
            continue
        lock, found = locks[number], None
        if lock_plan.reason:
            at_site.of_lock(lock)
        if base:
            found = find_base(project, base, lock.record.bases, parse_build_args(build_arg), frozen=locked or offline)
            lock = amend_lock(project, lock_plan, lock, bases=lock.record.bases | found.digests)
        plan = plan_build(project, lock_plan.name, lock, kind, compress, found)
        with project.cache.shared_lock():  # until it is current, `clean` would take the new build for an old one
            summary = _carry_out(project, plan, start, offline=offline, check=not no_check)
        start = time.monotonic()
        reports.append(summary.facts())
        failed += [plan.name] * (summary.check.status == "failed")
        if not json:
            summary.show()
    if json:
        show_json({"builds": reports})
    if failed:
        raise DeviceError(f"the check failed for {', '.join(failed)}", "the findings in the summary say what to do")


def _carry_out(project: Project, plan: BuildPlan, start: float, *, offline: bool, check: bool) -> Summary:
    from torchkiln.cli.views.summary import Summary
    from torchkiln.image.store import make_current
    from torchkiln.results.check import Check, check_image
    from torchkiln.results.store import mark_results_folder

    image = plan.finished()
    reused = image is not None
    if not image:
        from torchkiln.image.build import build_image

        project.reporter.note(f"building {plan.name}: {plan.lock.describe()}")
        image = build_image(project, plan, offline=offline)
    outcome = check_image(project, image, offline=offline) if check else Check()
    if not outcome.image_is_broken:
        image = make_current(project, image)
        mark_results_folder(project)
    return Summary(project, plan, image, outcome, reused, time.monotonic() - start)


def _foresee(project: Project, lock_plan: LockPlan, kind: str, compress: str, base: str) -> dict[str, Any]:
    from torchkiln.image.plan import plan_build
    from torchkiln.image.store import current_path

    path = project.label(current_path(project, lock_plan.name, kind))
    steps = ["copy the starter"] * lock_plan.needs_starter
    if lock_plan.reason or not lock_plan.existing:
        steps += [f"lock {project.label(lock_plan.folder)} ({lock_plan.reason})", f"build {path}"]
    elif base or kind == "docker":  # whether it exists already is for a registry or the daemon to say
        steps.append(f"build {path}")
    else:
        plan = plan_build(project, lock_plan.name, lock_plan.existing, kind, compress)
        steps.append(f"{'reuse' if plan.finished() else 'build'} {project.label(plan.path)} as {path}")
    return {"name": lock_plan.name, "path": path, "steps": steps}
