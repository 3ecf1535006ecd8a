"""Deciding, with no network, whether a lock is up to date and what a new one would be made from."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cache, partial
from pathlib import Path

from torchkiln.catalog.flavors import CONDA_NAMES, CORE, Flavor, find_flavor
from torchkiln.catalog.platforms import PLATFORMS, Platform, find_platform
from torchkiln.lock import fidelity, store
from torchkiln.lock.model import RECORD_FILE, Lock, LockRecord, SpecChoice
from torchkiln.lock.validation import check_named_packages
from torchkiln.net.urls import refuse_secret_query, stored_form, strip_credentials
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest, one_of
from torchkiln.project.settings import FILE_NAME, SOURCES, conda_setting
from torchkiln.spec.discovery import STARTER_SPEC, find_spec, is_copy_of, is_starter, starter_place
from torchkiln.spec.inferred.hints import with_install_hints
from torchkiln.spec.loader import load_spec
from torchkiln.spec.model import NO_DEFAULT_GROUPS, Address, PipItem, Spec
from torchkiln.spec.neighbours import MANIFESTS
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import InputError, NewerFormat
from torchkiln.system.files import fingerprint
from torchkiln.system.records import read_record
from torchkiln.system.text import read_text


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
    outgrows_starter: bool = False
    """This says whether the starter's own locks lack something that the project needs."""
    automatic: "Automatic | None" = None

    @property
    def previous(self) -> Lock | None:
        """Return the lock that a new one stays near to."""
        return self.existing if self.keep_versions else None


@dataclass(frozen=True)
class Automatic:
    """What `auto` leaves open until the packages are solved."""

    number: int
    """This becomes the lock's `automatic`."""
    other_flavors: Sequence[Flavor]
    plan_for: Callable[[Flavor], LockPlan]


@dataclass(frozen=True, kw_only=True)
class ResolvedRequest:
    """A request with its flags checked and its platform known. The plans of all flavors are made from one."""

    asked: LockRequest
    platform: Platform
    source: str
    as_of: date | None
    spec_file: Path | None
    """If there is none, the spec is searched for."""
    extras: tuple[str, ...] | None
    groups: tuple[str, ...] | None
    """If either is None, the lock's own are kept."""
    starter: Path = STARTER_SPEC
    """This is taken if the project has no spec."""
    read_spec: Callable[[Path, tuple[str, ...], tuple[str, ...]], Spec]
    """This reads a file with its extras and groups. Each is read only once."""
    read_lock: Callable[[Path], Lock | None]
    """This reads the old lock in a folder, also only once."""


def resolve_request(project: Project, request: LockRequest, platform: Platform | None = None) -> ResolvedRequest:
    """Check a request's flags. Unless a platform is given, it is the request's, or else that of the named lock."""
    if request.name and not re.fullmatch(r"[A-Za-z0-9][\w.-]*", request.name, re.ASCII):
        raise InputError(f"{request.name!r} cannot be a name", "use letters, digits, dots, dashes and underscores")
    platform = platform or (find_platform(request.platform) if request.platform else platform_of(project, request.name))
    groups = [*request.group, *[NO_DEFAULT_GROUPS] * request.no_default_groups]
    return ResolvedRequest(
        asked=request,
        platform=platform,
        source=one_of("--source", request.source or project.settings.source, SOURCES),
        as_of=_parse_as_of(request.as_of or "today"),
        spec_file=named_spec(project, request.spec),
        extras=_names_in(request.extra) if request.extra else None,
        groups=_names_in(groups) if groups else None,
        read_spec=cache(partial(_read_spec, project, platform)),
        read_lock=cache(partial(_existing, project, upgrade=request.upgrade)),
    )


def plan_lock(project: Project, request: LockRequest) -> LockPlan:
    """Plan the lock of a request that has one flavor, or that names a lock."""
    return plan_flavor(project, resolve_request(project, request), request.flavor)


def plan_flavor(project: Project, request: ResolvedRequest, flavor_name: str) -> LockPlan:
    """Plan one flavor's lock. If the flavor is left out, it is that of the named lock."""
    asked, platform = request.asked, request.platform
    name = platform.suffixed(asked.name or find_flavor(flavor_name).name)
    folder = project.settings.envs_dir / name
    existing = request.read_lock(folder)
    if existing and existing.platform != platform:
        message = f"{existing.label} is a lock for {existing.platform.name}, not for {platform.name}"
        raise InputError(message, "give this one another --name")
    flavor = find_flavor(flavor_name or (existing.record.flavor if existing else ""), platform)
    old = existing.record if existing else None
    recorded = project.root / old.spec.path if old else None
    path = request.spec_file or find_spec(project, recorded)
    needs_starter = not (path or existing)
    if needs_starter:
        path = request.starter
        if path == STARTER_SPEC and store.has_lock(STARTER / name):
            existing = store.read_lock(STARTER / name, project.label(folder))
            old, recorded = existing.record, path
    if not path:
        assert old
        if asked.upgrade or old.flavor != flavor.name:
            raise InputError(f"the lock's spec, {old.spec.path}, is gone", "name one with --spec")
        project.reporter.note(f"{old.spec.path} is gone, so {project.label(folder)} is used as it is")
        return LockPlan(name=name, folder=folder, flavor=flavor, choice=old.spec, existing=existing)

    # A lock of the starter, or of another flavor, says nothing about the one that replaces it.
    same = old if old and recorded and old.flavor == flavor.name and _is_same_spec(recorded, path) else None
    extras, groups = extras_and_groups(request, same if recorded == path else None)
    stored = project.relative(starter_place(project) if needs_starter else path)
    spec = request.read_spec(path, extras, groups)
    kept = None if asked.upgrade else same
    as_of = kept.as_of if kept and not asked.as_of else request.as_of
    is_preferred = bool(kept and kept.as_of_is_preferred and not asked.as_of)
    spec = replace(spec, on_custom_base=bool(existing and existing.record.base))
    if spec.exclude_newer:
        as_of, is_preferred = firm_cutoff(request, spec, None if is_preferred else kept), False
    plan = LockPlan(
        name=name,
        folder=folder,
        flavor=flavor,
        spec=spec,
        choice=SpecChoice(path=stored, extras=extras, groups=groups),
        source=kept.source if request.source == "auto" and kept else request.source,
        as_of=as_of,
        as_of_is_preferred=is_preferred,
        inputs=fingerprint([spec.digest, flavor.name, str(None if is_preferred else as_of), project.settings.glibc]),
        existing=existing,
        keep_versions=bool(kept and kept.as_of == as_of),
        upgraded=_upgraded(asked, existing),
        needs_starter=needs_starter,
    )
    stale_reason = "--upgrade was given" if asked.upgrade else _stale_reason(project, plan, spec)
    plan = replace(plan, stale_reason=stale_reason, spec=spec_with_readme_hints(project, spec, plan.previous))
    _check_against_spec(project, plan, spec)
    return plan


def firm_cutoff(request: ResolvedRequest, spec: Spec, kept: LockRecord | None = None) -> date | None:
    """Return the date of the spec's exclude-newer, or else of --as-of. An age counts from the first lock's date."""
    if not spec.exclude_newer:
        return request.as_of
    limit = spec.exclude_newer.limit
    if isinstance(limit, timedelta):
        old = kept.as_of if kept and not request.asked.as_of else None
        return min(old or request.as_of or date.max, date.today() - limit - timedelta(days=1))
    if request.asked.as_of and request.as_of != limit:
        message = f"--as-of differs from exclude-newer, which is {limit} ({spec.exclude_newer.origin})"
        raise InputError(message, "change the date there")
    return limit


def platform_of(project: Project, name: str) -> Platform:
    """Return the platform of the lock with just this name. Of a lock that cannot be read, the name itself tells."""
    with suppress(InputError):
        return find_platform(read_record(LockRecord, project.settings.envs_dir / name / RECORD_FILE, "", "").platform)
    return next(each for each in reversed(PLATFORMS) if name.endswith(each.suffix))


def extras_and_groups(request: ResolvedRequest, old: LockRecord | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the extras and the groups that the request names, or else those of an old lock."""
    extras, groups = (old.spec.extras, old.spec.groups) if old else ((), ())
    return extras if request.extras is None else request.extras, groups if request.groups is None else request.groups


def spec_with_readme_hints(project: Project, spec: Spec, previous: Lock | None = None) -> Spec:
    """Return the spec with the README's pins, unless it is the usual starter or its lock predates them."""
    predates = previous and previous.record.wider_inputs is None
    return spec if predates or is_copy_of(STARTER_SPEC, spec.files[0]) else with_install_hints(project, spec)


def named_spec(project: Project, given: str) -> Path | None:
    """Return the file that --spec leads to, if it was given."""
    if not given:
        return None
    path = Path(os.path.normpath(project.cwd / given))
    # Another tool's lock is followed through its manifest, which says what is for development only.
    manifests = (path.with_name(name) for name in MANIFESTS.get(path.name, ()) if path.name != "conda-lock.yml")
    return next(filter(Path.is_file, manifests), path) if path.is_file() else path


def _upgraded(request: LockRequest, existing: Lock | None) -> frozenset[str]:
    """Return the names as the lock has them. torch moves only with its companions, which are built for one release."""
    if not existing:
        return frozenset()
    names = {existing.find_package(name) for name in _names_in(request.upgrade_package)}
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
    if old.infer != project.settings.infer and (old.inferred or not old.infer):
        return "the setting infer has changed"
    if setting := next((each for each in old.prebuilt.values() if not getattr(project.settings, each, True)), None):
        return f"it has a wheel of a server that the setting {setting} turns off"
    if old.inputs != plan.inputs:
        return f"{plan.choice.path}{' or the setting conda' * bool(project.settings.conda)} has changed"
    if old.wider_inputs not in (None, spec.wider_digest):
        return f"{spec.locked_in or plan.choice.path} or a file beside it has changed"
    if old.further_inputs not in ("", spec.further_digest):
        return f"what {plan.choice.path} or the project's own package requires has changed"
    if not old.further_inputs and (lacking := next(fidelity.omissions(spec, plan.existing), None)):
        return f"it lacks {lacking}"
    if old.variables != spec.variables:
        return f"the variables of {plan.choice.path} have changed"
    return next((error.message for error in fidelity.violations(spec, plan.existing)), None)


def _check_against_spec(project: Project, plan: LockPlan, spec: Spec) -> None:
    if plan.stale_reason and spec.refusals:
        raise spec.refusals[0]
    with_address: list[Address | PipItem] = [*spec.addresses, *spec.pip]
    for each in with_address:
        if stored_form(each.url) != each.url:  # the lock lacks these credentials, and a build will need them
            project.http.remember(each.url)
        if plan.stale_reason:
            refuse_secret_query(each.url, each.origin)
    if plan.existing and not plan.stale_reason:
        check_named_packages(plan.existing, [item.name for item in spec.conda])


def _read_spec(project: Project, platform: Platform, path: Path, extras: Sequence[str], groups: Sequence[str]) -> Spec:
    root = STARTER.parent if path.parent == STARTER else project.root
    spec = load_spec(root, path, extras, groups, platform, project.settings.conda)
    # Another tool's lock names the mirror that it was made through, which is no source of its own.
    mirror = strip_credentials(project.mirrors.pip_index).rstrip("/") if spec.hashed_in else None
    spec.addresses = [each for each in spec.addresses if not (each.only and strip_credentials(each.url) == mirror)]
    return spec


def require_unchanged_spec(project: Project, plan: LockPlan) -> None:
    """Refuse a plan whose spec has been changed since it was read, as by an `add` in another shell."""
    if not plan.spec:
        return
    settings, choice = project.root / FILE_NAME, plan.choice
    conda = conda_setting(read_text(settings, FILE_NAME) if settings.exists() else "")
    root, path = STARTER.parent if plan.needs_starter else project.root, plan.spec.files[0]
    now, then = load_spec(root, path, choice.extras, choice.groups, plan.flavor.platform, conda), plan.spec
    if (now.digest, now.wider_digest, now.further_digest) != (then.digest, then.wider_digest, then.further_digest):
        raise InputError(f"{choice.path} or {FILE_NAME} was changed meanwhile", "run the command again")


def _parse_as_of(text: str) -> date | None:
    """Return the date, or None for `today`, which is no limit at all."""
    try:
        return None if text.lower() == "today" else date.fromisoformat(text)
    except ValueError as error:
        raise InputError(f"--as-of cannot be {text!r}", "write the date as YYYY-MM-DD, or today") from error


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


def _is_same_spec(recorded: Path, path: Path) -> bool:
    """Return whether a file carries on from a lock's spec, as any does unless it replaces the starter."""
    return recorded == path or not recorded.exists() or not is_starter(recorded) or is_starter(path)


def _names_in(given: Sequence[str]) -> tuple[str, ...]:
    """Return the names in a repeated flag's values, which may have commas. An empty value names none."""
    return tuple(sorted({name.strip() for each in given for name in each.split(",")} - {""}))
