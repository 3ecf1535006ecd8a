"""Carrying out a plan: the lock as it is, or a new one."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path

from torchkiln.catalog.platforms import host_platform
from torchkiln.lock import store
from torchkiln.lock.model import Lock, changes
from torchkiln.lock.plan import LockPlan, require_unchanged_spec
from torchkiln.project.model import Project
from torchkiln.project.request import naming_options
from torchkiln.spec.discovery import STARTER_SPEC, starter_place
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import StaleLock
from torchkiln.system.files import write_atomic
from torchkiln.system.limits import usable_memory
from torchkiln.system.tasks import in_parallel
from torchkiln.system.text import brief

_MOST_SOLVERS, _BYTES_PER_SOLVER = 3, 600 << 20


def require_fresh(project: Project, plan: LockPlan) -> Lock:
    if plan.stale_reason or not plan.existing:
        hint = (
            f"with a network, run: torchkiln lock {naming_options(plan.name, plan.flavor.name, plan.flavor.platform)}"
        )
        raise StaleLock(f"the lock {project.label(plan.folder)} is not up to date: {plan.stale_reason}", hint)
    return plan.existing


def ensure_locks(project: Project, plans: Sequence[LockPlan], *, frozen: bool = False) -> list[tuple[LockPlan, Lock]]:
    """Return each plan's lock, solving the stale ones side by side as far as cores and memory allow.

    Each comes with the plan that was carried out, which under `auto` may be another flavor's. With `frozen`, the
    locks are used as they are and nothing is written.
    """
    if frozen:
        return [(plan, require_fresh(project, plan)) for plan in plans]
    if starter := next((plan.spec for plan in plans if plan.needs_starter), None):
        copy_starter(project, starter.files[0], with_locks=not any(plan.outgrows_starter for plan in plans))
    return _side_by_side(project, [partial(_ensure_lock, project, plan) for plan in plans])


def solve_locks(project: Project, plans: Sequence[LockPlan]) -> list[tuple[LockPlan, Lock]]:
    """Return what `ensure_locks` would, and write nothing."""
    return _side_by_side(project, [partial(_solve, project, plan) for plan in plans])


def _side_by_side(project: Project, calls: list[Callable[[], tuple[LockPlan, Lock]]]) -> list[tuple[LockPlan, Lock]]:
    at_once = min(project.jobs, _MOST_SOLVERS, (usable_memory(os.environ) or inf) // _BYTES_PER_SOLVER)
    return in_parallel(calls, max(1, int(at_once)))


def _ensure_lock(project: Project, plan: LockPlan) -> tuple[LockPlan, Lock]:
    done, lock = _solve(project, plan)
    if not plan.stale_reason:
        return plan, amend_lock(project, plan, lock, spec=plan.choice)  # another file may hold the same spec
    save_lock(project, done, lock)
    if done.existing:
        differences = changes(done.existing.versions, lock.versions)
        project.reporter.note(f"{done.name} changes: {brief(differences, 40) or 'none'}")
    return done, lock


def _solve(project: Project, plan: LockPlan) -> tuple[LockPlan, Lock]:
    if plan.existing and not plan.stale_reason:
        return plan, plan.existing
    from torchkiln.lock.refresh import new_lock  # slow to import, and seldom needed

    host_platform()
    project = project.for_platform(plan.flavor.platform)
    project.reporter.note(f"locking {plan.name}: {plan.stale_reason}")
    with project.cache.shared_lock(), project.cache.scratch() as work:
        done, lock = new_lock(project, plan, work)
    return replace(done, stale_reason=plan.stale_reason), lock


def amend_lock(project: Project, plan: LockPlan, lock: Lock, **fields: object) -> Lock:
    """Change what lock.json records beside the packages."""
    if any(getattr(lock.record, name) != value for name, value in fields.items()):
        lock = store.with_fields(lock, **fields)
        save_lock(project, plan, lock)
    return lock


def save_lock(project: Project, plan: LockPlan, lock: Lock) -> None:
    with project.cache.lock_path(project.settings.envs_dir):
        require_unchanged_spec(project, plan)
        store.write_lock(plan.folder, lock)


def copy_starter(project: Project, starter: Path = STARTER_SPEC, *, with_locks: bool = True) -> None:
    envs, place = project.settings.envs_dir, starter_place(project)
    folders = sorted(filter(store.has_lock, STARTER.iterdir())) if with_locks and starter == STARTER_SPEC else []
    for folder in (folder for folder in folders if not (envs / folder.name).exists()):
        with project.cache.lock_path(envs):
            store.write_lock(envs / folder.name, store.read_lock(folder, folder.name))
    write_atomic(place, starter.read_bytes())
    spec = "the starter" if starter == STARTER_SPEC else "a blank one"
    copied = f"{spec} and its locks were" if folders else f"{spec} was"
    project.reporter.note(
        f"found no spec, so {copied} copied to {project.label(envs)}/; add your packages to {project.label(place)}"
    )
