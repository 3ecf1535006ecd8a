"""Deciding, with no network, whether a lock is up to date and what a new one would be made from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from torchkiln.assets import STARTER
from torchkiln.errors import InputError, NewerFormat, UsageError
from torchkiln.files import fingerprint
from torchkiln.flavors import MAIN_FLAVORS, Flavor, find_flavor
from torchkiln.lock import store
from torchkiln.lock.model import Lock, SpecChoice
from torchkiln.lock.validation import check_named_packages
from torchkiln.net.urls import refuse_secret_query, stored_form
from torchkiln.project import Project
from torchkiln.request import LockRequest, one_of
from torchkiln.settings import SOURCES
from torchkiln.spec.discovery import STARTER_SPEC, find_spec, is_starter, starter_place
from torchkiln.spec.loader import load_spec
from torchkiln.spec.model import Address, PipItem, Spec


@dataclass(frozen=True, kw_only=True)
class LockPlan:
    name: str
    folder: Path
    flavor: Flavor
    spec: Spec | None = None
    """A lock whose spec is gone has none, and is used as it is."""
    choice: SpecChoice
    source: str = ""
    as_of: date | None = None
    inputs: str = ""
    existing: Lock | None
    keep_versions: bool = True
    """If this is set, a new lock stays as near as it can to the existing one."""
    stale_reason: str | None = None
    needs_starter: bool = False


def plan_lock(project: Project, request: LockRequest, site_flavors: Sequence[str] = ()) -> LockPlan:
    """Plan one flavor's lock. For `auto`, `site_flavors` are those that suit the site's GPUs, best first."""
    if request.name and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", request.name, re.ASCII):
        raise InputError(f"{request.name!r} cannot be a name", "use letters, digits, dots, dashes and underscores")
    if not (request.flavor or request.name):
        raise _no_flavor()
    flavor = _flavor(project, request, site_flavors) if request.flavor else None
    name = request.name or (flavor.name if flavor else "")
    folder = project.settings.envs_dir / name
    existing = _existing(project, folder, request.upgrade)
    if not flavor:
        if not existing:
            raise _no_flavor()
        flavor = find_flavor(existing.record.flavor)
    old = existing.record if existing else None
    recorded = project.root / old.spec.path if old else None
    path = project.root / request.spec if request.spec else find_spec(project, recorded)
    needs_starter = not (path or existing)
    if needs_starter:
        path = STARTER_SPEC
        if store.has_lock(STARTER / name):
            existing = store.read_lock(STARTER / name, project.label(folder))
            old, recorded = existing.record, path
    if not path:
        assert old
        if request.upgrade or old.flavor != flavor.name:
            raise InputError(f"the lock's spec, {old.spec.path}, is gone", "name one with --spec")
        project.reporter.note(f"{old.spec.path} is gone, so {project.label(folder)} is used as it is")
        return LockPlan(name=name, folder=folder, flavor=flavor, choice=old.spec, existing=existing)

    # A lock of the starter, or of another flavor, says nothing about the one that replaces it.
    same = old if old and recorded and old.flavor == flavor.name and _continues(recorded, path) else None
    choice = SpecChoice(
        path=project.relative(starter_place(project) if needs_starter else path),
        extras=_chosen(request.extra, same.spec.extras if same and recorded == path else ()),
        groups=_chosen(request.group, same.spec.groups if same and recorded == path else ()),
    )
    spec = load_spec(
        path.parent.parent if needs_starter else project.root, path, choice.extras, choice.groups, project.platform
    )
    with_address: list[Address | PipItem] = [*spec.addresses, *spec.pip]
    for each in with_address:
        if stored_form(each.url) != each.url:  # the lock lacks these credentials, and a build will need them
            project.http.remember(each.url)
    kept = None if request.upgrade else same
    as_of = _day(request.as_of) or (kept.as_of if kept else None)
    source = one_of("--source", request.source or project.settings.source, SOURCES)
    if source == "auto" and kept:
        source = kept.source
    inputs = fingerprint([spec.digest, flavor.name, str(as_of), project.settings.glibc])
    if request.upgrade:
        reason = "--upgrade was given"
    elif not old:
        reason = "there is none yet"
    elif source not in (old.source, "auto"):
        reason = f"its torch is from {old.source}, not {source}"
    elif old.inputs != inputs:
        same_options = (old.flavor, old.as_of, old.glibc) == (flavor.name, as_of, project.settings.glibc)
        reason = f"{choice.path} has changed" if same_options else "its flavor, date or glibc differs"
    else:
        reason = None
    if existing and not reason:
        check_named_packages(existing, [item.name for item in spec.conda])
    for each in with_address if reason else ():
        refuse_secret_query(each.url, each.origin)
    return LockPlan(
        name=name,
        folder=folder,
        flavor=flavor,
        spec=spec,
        choice=choice,
        source=source,
        as_of=as_of,
        inputs=inputs,
        existing=existing,
        keep_versions=bool(kept and kept.as_of == as_of),
        stale_reason=reason,
        needs_starter=needs_starter,
    )


def _day(text: str) -> date | None:
    try:
        return date.fromisoformat(text) if text else None
    except ValueError as error:
        raise InputError(f"--as-of cannot be {text!r}", "write the day as YYYY-MM-DD") from error


def _no_flavor() -> UsageError:
    return UsageError("which flavor?", f"add --flavor, with one of: {', '.join(MAIN_FLAVORS)}, auto")


def _flavor(project: Project, request: LockRequest, site_flavors: Sequence[str]) -> Flavor:
    if request.flavor.lower() != "auto":
        return find_flavor(request.flavor)
    from torchkiln.lock.torch.advice import automatic_flavor  # slow to import, and seldom needed

    path = project.root / request.spec if request.spec else find_spec(project, None)
    spec = load_spec(project.root, path or STARTER_SPEC, request.extra, request.group, project.platform)
    flavor, evidence = automatic_flavor(spec, site_flavors)
    project.reporter.note(f"flavor: {flavor.name}, going by {evidence}")
    return flavor


def _existing(project: Project, folder: Path, upgrade: bool) -> Lock | None:
    store.refuse_foreign_files(folder, project.label(folder))
    try:
        return store.read_lock(folder, project.label(folder)) if store.has_lock(folder) else None
    except NewerFormat:
        raise
    except InputError:
        if upgrade:  # which is the remedy for a damaged lock
            return None
        raise


def _continues(recorded: Path, path: Path) -> bool:
    return recorded == path or not recorded.exists() or not is_starter(recorded) or is_starter(path)


def _chosen(given: Sequence[str], recorded: tuple[str, ...]) -> tuple[str, ...]:
    """An empty name, as in --extra '', clears the recorded ones."""
    names = {name.strip() for each in given for name in each.split(",")}
    return tuple(sorted(names - {""})) if given else recorded
