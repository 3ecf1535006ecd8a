"""Deciding, with no network, whether a lock is up to date and what a new one would be made from."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from torchkiln.catalog.flavors import CONDA_NAMES, CORE, Flavor, find_flavor
from torchkiln.catalog.platforms import PLATFORMS, Platform, find_platform
from torchkiln.lock import store
from torchkiln.lock.model import RECORD_FILE, Lock, LockRecord, SpecChoice
from torchkiln.lock.validation import check_named_packages
from torchkiln.net.urls import refuse_secret_query, stored_form
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest, one_of
from torchkiln.project.settings import SOURCES
from torchkiln.spec.discovery import STARTER_SPEC, find_spec, is_starter, starter_place
from torchkiln.spec.loader import load_spec
from torchkiln.spec.model import Address, PipItem, Spec
from torchkiln.spec.neighbours import MANIFESTS
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import InputError, NewerFormat
from torchkiln.system.files import fingerprint
from torchkiln.system.records import read_record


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
    as_of_is_preferred: bool = False
    inputs: str = ""
    existing: Lock | None
    keep_versions: bool = True
    """If this is set, a new lock stays as near as it can to the existing one."""
    upgraded: frozenset[str] = frozenset()
    """These packages move all the same."""
    stale_reason: str | None = None
    needs_starter: bool = False
    automatic: "Automatic | None" = None


@dataclass(frozen=True)
class Automatic:
    """What `auto` leaves open until the packages are solved."""

    number: int
    """This becomes the lock's `automatic`."""
    other_flavors: Sequence[Flavor]
    plan_for: Callable[[Flavor], LockPlan]


def plan_lock(project: Project, request: LockRequest) -> LockPlan:
    """Plan one flavor's lock. If the flavor or the platform is left out, it is that of the named lock."""
    if request.name and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", request.name, re.ASCII):
        raise InputError(f"{request.name!r} cannot be a name", "use letters, digits, dots, dashes and underscores")
    platform = find_platform(request.platform) if request.platform else platform_of(project, request.name)
    name = platform.suffixed(request.name or find_flavor(request.flavor).name)
    folder = project.settings.envs_dir / name
    existing = _existing(project, folder, request.upgrade)
    if existing and existing.platform != platform:
        message = f"{existing.label} is a lock for {existing.platform.name}, not for {platform.name}"
        raise InputError(message, "give this one another --name")
    flavor = find_flavor(request.flavor or (existing.record.flavor if existing else ""), platform)
    old = existing.record if existing else None
    recorded = project.root / old.spec.path if old else None
    path = spec_path(project, request, recorded)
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
        extras=chosen(request.extra, same.spec.extras if same and recorded == path else ()),
        groups=chosen(request.group, same.spec.groups if same and recorded == path else ()),
    )
    root = path.parent.parent if needs_starter else project.root
    spec = load_spec(root, path, choice.extras, choice.groups, platform, project.settings.conda)
    kept = None if request.upgrade else same
    as_of = parse_day(request.as_of) if request.as_of else kept.as_of if kept else None
    is_preferred = bool(kept and kept.as_of_is_preferred and not request.as_of)
    source = one_of("--source", request.source or project.settings.source, SOURCES)
    plan = LockPlan(
        name=name,
        folder=folder,
        flavor=flavor,
        spec=spec,
        choice=choice,
        source=kept.source if source == "auto" and kept else source,
        as_of=as_of,
        as_of_is_preferred=is_preferred,
        inputs=fingerprint([spec.digest, flavor.name, str(None if is_preferred else as_of), project.settings.glibc]),
        existing=existing,
        keep_versions=bool(kept and kept.as_of == as_of),
        upgraded=_upgraded(request, existing),
        needs_starter=needs_starter,
    )
    plan = replace(plan, stale_reason="--upgrade was given" if request.upgrade else _stale_reason(project, plan, spec))
    _check_against_spec(project, plan, spec)
    return plan


def platform_of(project: Project, name: str) -> Platform:
    """Return the platform of the lock with just this name. Of a lock that cannot be read, the name itself tells."""
    with suppress(InputError):
        return find_platform(read_record(LockRecord, project.settings.envs_dir / name / RECORD_FILE, "", "").platform)
    return next(each for each in reversed(PLATFORMS) if name.endswith(each.suffix))


def spec_path(project: Project, request: LockRequest, recorded: Path | None) -> Path | None:
    if not request.spec:
        return find_spec(project, recorded)
    path = Path(os.path.normpath(project.cwd / request.spec))
    # Another tool's lock is followed through its manifest, which says what is for development only.
    manifests = (path.with_name(name) for name in MANIFESTS.get(path.name, ()) if path.name != "conda-lock.yml")
    return next(filter(Path.is_file, manifests), path) if path.is_file() else path


def _upgraded(request: LockRequest, existing: Lock | None) -> frozenset[str]:
    """Return the names as the lock has them. torch moves only with its companions, which are built for one release."""
    if not existing:
        return frozenset()
    names = {existing.find_package(name) for name in chosen(request.upgrade_package, ())}
    family = {*CORE, *CONDA_NAMES.values()}
    return frozenset(names | family if names & family else names)


def _stale_reason(project: Project, plan: LockPlan, spec: Spec) -> str | None:
    if not plan.existing:
        return "there is none yet"
    old = plan.existing.record
    if plan.upgraded:
        return "--upgrade-package was given"
    if plan.source not in (old.source, "auto"):
        return f"its torch is from {old.source}, not {plan.source}"
    if (old.flavor, old.as_of, old.glibc) != (plan.flavor.name, plan.as_of, project.settings.glibc):
        return "its flavor, date or glibc differs"
    if old.nvcc != project.settings.nvcc and plan.flavor.vendor == "nvidia":
        return "the setting nvcc has changed"
    if old.inputs != plan.inputs:
        return f"{plan.choice.path}{' or the setting conda' * bool(project.settings.conda)} has changed"
    if old.wider_inputs not in (None, spec.wider_digest):
        return f"{spec.locked_in or plan.choice.path} or a file beside it has changed"
    return None


def _check_against_spec(project: Project, plan: LockPlan, spec: Spec) -> None:
    with_address: list[Address | PipItem] = [*spec.addresses, *spec.pip]
    for each in with_address:
        if stored_form(each.url) != each.url:  # the lock lacks these credentials, and a build will need them
            project.http.remember(each.url)
        if plan.stale_reason:
            refuse_secret_query(each.url, each.origin)
    if plan.existing and not plan.stale_reason:
        check_named_packages(plan.existing, [item.name for item in spec.conda])


def parse_day(text: str) -> date | None:
    """`today` is no limit at all."""
    try:
        return None if text.lower() == "today" else date.fromisoformat(text)
    except ValueError as error:
        raise InputError(f"--as-of cannot be {text!r}", "write the day as YYYY-MM-DD, or today") from error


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


def chosen(given: Sequence[str], recorded: tuple[str, ...]) -> tuple[str, ...]:
    """An empty name, as in --extra '', clears the recorded ones."""
    names = {name.strip() for each in given for name in each.split(",")}
    return tuple(sorted(names - {""})) if given else recorded
