"""Planning the lock of `--flavor auto`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torchkiln.catalog.flavors import SERIES, Flavor, release_day
from torchkiln.catalog.platforms import Platform, find_platform
from torchkiln.lock.auto.day import Day, day_of
from torchkiln.lock.auto.flavor import Choice, Gpus, is_on_pypi, rank_flavors, suits
from torchkiln.lock.model import RECORD_FILE, LockRecord
from torchkiln.lock.plan import Automatic, LockPlan, chosen, parse_day, plan_lock, spec_path
from torchkiln.lock.torch.preferences import with_pin
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest
from torchkiln.spec.discovery import STARTER_SPEC, is_starter
from torchkiln.spec.install_lines import with_install_hints
from torchkiln.spec.loader import load_spec
from torchkiln.spec.model import Pin, Spec
from torchkiln.system.errors import InputError
from torchkiln.system.records import read_record
from torchkiln.system.reporter import Reporter
from torchkiln.system.text import Origin

_STARTER_FLAVOR = "cu121"


def plan_automatic_lock(project: Project, request: LockRequest, gpus: Gpus, *, frozen: bool) -> LockPlan:
    """Choose a flavor and say why. With `frozen`, no network is used."""
    platform = find_platform(request.platform)
    records = sorted(_records(project, request.name, platform), key=lambda record: -record.automatic)
    path = spec_path(project, request, project.root / records[0].spec.path if records else None)
    if records and not path:
        return plan_lock(project, replace(request, flavor=records[0].flavor))
    own = [record for record in records if project.root / record.spec.path == path]
    last = own[0] if own and own[0].automatic else None
    extras, groups = (
        chosen(request.extra, last.spec.extras if last else ()),
        chosen(request.group, last.spec.groups if last else ()),
    )
    root = project.root if path else STARTER_SPEC.parent
    spec = load_spec(root, path or STARTER_SPEC, extras, groups, platform, project.settings.conda)
    starter = not path or is_starter(path)
    spec = spec if starter else with_install_hints(project, spec)
    day = None if starter or frozen else _preferred_day(project, request, spec, own)
    choices = _choices(project, request, spec, gpus, day)
    choices = _led_by_a_lock(
        project, request, choices, [] if request.upgrade or request.as_of else own, starter=starter
    )
    number = 1 + max((record.automatic for record in records), default=0)

    def plan_for(flavor: Flavor) -> LockPlan:
        named = project.label(path) if path and not starter else request.spec
        plan = plan_lock(project, replace(request, flavor=flavor.name, spec=named, extra=extras, group=groups))
        if plan.spec and gpus.title and flavor.vendor != "cpu":
            plan.spec.preferred.insert(0, gpus.pin_for(flavor))
        if day and not plan.keep_versions:
            plan = replace(plan, as_of=day.date, as_of_is_preferred=True)
        return replace(plan, automatic=Automatic(number, [each.flavor for each in choices[1:]], plan_for))

    plan = plan_for(choices[0].flavor)
    project.reporter.note(f"flavor: {plan.flavor.name}, going by {choices[0].evidence}; --flavor chooses another")
    if gpus.title and plan.flavor.vendor != "cpu" and not suits(spec, plan.flavor, gpus):
        remedy = f"loosen the pins on torch, and {gpus.best[0]} would" if gpus.best else "no flavor is known to"
        project.reporter.warn(f"no torch within the pins can use {gpus.title}; {remedy}")
    if day and plan.as_of_is_preferred and not plan.keep_versions:
        effect = "loose requirements get the releases of that day; --as-of today gives the newest"
        project.reporter.note(f"as of {day.date}, {day.evidence}: {effect}")
    return plan


def _records(project: Project, name: str, platform: Platform) -> Iterator[LockRecord]:
    """Yield the locks that a flavor alone would name, or the one that --name does."""
    for path in sorted(project.settings.envs_dir.glob(f"*/{RECORD_FILE}")):
        with suppress(InputError):  # which matters only if it is the one that is chosen
            record = read_record(LockRecord, path, "", "")
            if path.parent.name == platform.suffixed(name or record.flavor):
                yield record


def _preferred_day(project: Project, request: LockRequest, spec: Spec, own: list[LockRecord]) -> Day | None:
    """Only a first lock is dated, and one that replaces it keeps its day."""
    if request.as_of or request.upgrade or spec.locked:
        return None
    if own and own[0].automatic:
        return Day(own[0].as_of, "as in the last lock") if own[0].as_of and own[0].as_of_is_preferred else None
    return None if any(record.flavor != "cpu" for record in own) else day_of(project, spec)


def _choices(project: Project, request: LockRequest, spec: Spec, gpus: Gpus, day: Day | None) -> list[Choice]:
    limit = parse_day(request.as_of) if request.as_of else None
    if limit and (released := [v for series in SERIES for v in series.releases if release_day(v) <= limit]):
        spec = with_pin(spec, Pin("torch", (f"<={max(released)}",), Origin("--as-of"), requested=False))
    choices = rank_flavors(spec, gpus, limit or (day.date if day else None))
    if (request.source or project.settings.source).lower() == "pypi" and not choices[0].is_stated:
        return [each for each in choices if is_on_pypi(spec, each.flavor)] or choices
    return choices


def _led_by_a_lock(
    project: Project, request: LockRequest, choices: list[Choice], own: list[LockRecord], *, starter: bool
) -> list[Choice]:
    """Put first a flavor that is locked already, unless the spec itself has come to name another."""
    ranks = {each.flavor.name: rank for rank, each in enumerate(choices)}
    locked = sorted((record for record in own if record.flavor in ranks), key=lambda r: (-r.automatic, ranks[r.flavor]))
    if (
        starter
        and _STARTER_FLAVOR in ranks
        and not (request.upgrade or request.as_of or (locked and locked[0].automatic))
    ):
        name, evidence = _STARTER_FLAVOR, "the starter's own lock"
    elif not locked:
        return choices
    else:
        folder = project.settings.envs_dir / find_platform(request.platform).suffixed(request.name or locked[0].flavor)
        name, evidence = locked[0].flavor, f"the lock in {project.label(folder)}"
        quiet = replace(project, reporter=Reporter())
        if choices[0].is_stated and (
            not locked[0].automatic or plan_lock(quiet, replace(request, flavor=name)).stale_reason
        ):
            return choices
    return [Choice(choices[ranks[name]].flavor, evidence), *(each for each in choices if each.flavor.name != name)]
