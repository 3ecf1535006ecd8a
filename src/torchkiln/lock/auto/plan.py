"""Planning a lock with what the user has left open: the cutoff date, and under `--flavor auto` the flavor."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torchkiln.catalog.flavors import SERIES, Flavor, flavors_for, release_date
from torchkiln.catalog.platforms import Platform
from torchkiln.lock.auto.cutoff_date import CutoffDate, find_cutoff_date
from torchkiln.lock.auto.flavor import Choice, Gpus, is_on_pypi, lacks_volta, rank_flavors, suits
from torchkiln.lock.model import RECORD_FILE, LockRecord
from torchkiln.lock.plan import (
    Automatic,
    LockPlan,
    ResolvedRequest,
    extras_and_groups,
    firm_cutoff,
    plan_flavor,
    spec_with_readme_hints,
)
from torchkiln.lock.torch.advice import fits, fitting_flavors
from torchkiln.lock.torch.preferences import with_pin
from torchkiln.project.model import Project
from torchkiln.project.request import LockRequest
from torchkiln.spec.discovery import STARTER_SPEC, find_spec, is_copy_of, is_starter
from torchkiln.spec.model import Pin, Spec
from torchkiln.system.errors import InputError, Unsatisfiable
from torchkiln.system.records import read_record
from torchkiln.system.reporter import Reporter
from torchkiln.system.text import Origin

_STARTER_FLAVOR = "cu121"


def plan_automatic_lock(project: Project, request: ResolvedRequest, gpus: Gpus, *, frozen: bool) -> LockPlan:
    """Choose a flavor and say why. With `frozen`, no network is used."""
    records = sorted(_records(project, request.asked.name, request.platform), key=lambda record: -record.automatic)
    path = request.spec_file or find_spec(project, project.root / records[0].spec.path if records else None)
    if records and not path:
        return plan_flavor(project, request, records[0].flavor)
    own = [record for record in records if project.root / record.spec.path == path]
    extras, groups = extras_and_groups(request, own[0] if own and own[0].automatic else None)
    spec = spec_with_readme_hints(project, request.read_spec(path or request.starter, extras, groups))
    starter = is_copy_of(STARTER_SPEC, spec.files[0])
    if len(records) == len(own) == 1 and _keeps_its_flavor(request, spec, own[0]):
        project.reporter.note(f"flavor: {own[0].flavor}, going by the only lock; --flavor chooses another")
        return plan_flavor(project, replace(request, spec_file=path), own[0].flavor)
    if not own:
        _refuse_absent_builds(spec)
    cutoff = None if frozen else _preferred_cutoff(project, request.asked, spec, own)
    choices = _ranked_flavors(request, spec, gpus, cutoff)
    if not (request.asked.upgrade or request.asked.as_of):
        choices = _prefer_locked_flavor(project, request, choices, own, starter=starter)
    number = 1 + max((record.automatic for record in records), default=0)
    spec_file = request.spec_file if is_starter(spec.files[0]) else path
    settled = replace(request, spec_file=spec_file, extras=extras or request.extras, groups=groups or request.groups)

    def plan_for(flavor: Flavor) -> LockPlan:
        plan = plan_flavor(project, settled, flavor.name)
        if plan.spec and gpus.title and flavor.vendor != "cpu":
            plan = replace(plan, spec=replace(plan.spec, preferred=[gpus.pin_for(flavor), *plan.spec.preferred]))
        if cutoff and not plan.keep_versions:
            plan = replace(plan, as_of=cutoff.date, as_of_is_preferred=True)
        return replace(plan, automatic=Automatic(number, [each.flavor for each in choices[1:]], plan_for))

    plan = plan_for(choices[0].flavor)
    project.reporter.note(f"flavor: {plan.flavor.name}, going by {choices[0].evidence}; --flavor chooses another")
    if not (gpus.title or plan.existing or cutoff or request.as_of) and lacks_volta(spec, plan.flavor):
        project.reporter.note("its newest torch within the pins cannot use a V100; for one, give --flavor cu126")
    if gpus.title and plan.flavor.vendor != "cpu" and not suits(spec, plan.flavor, gpus):
        problem = f"no torch within the pins can use {gpus.title}"
        if not plan.existing:
            remedy = f"loosen the pins on torch, and {gpus.best[0]} would" if gpus.best else "no flavor is known to"
            raise Unsatisfiable(problem, f"{remedy}; for other GPUs, give --flavor {plan.flavor.name}")
        project.reporter.note(problem)
    if cutoff and plan.as_of_is_preferred and not plan.keep_versions:
        _announce(project, cutoff)
    return plan


def plan_named_lock(project: Project, request: ResolvedRequest, flavor: str, *, frozen: bool) -> LockPlan:
    """Plan the lock of a flavor that the user has named. That chooses the hardware, so the cutoff date is auto's."""
    plan = plan_flavor(project, request, flavor)
    if frozen or plan.keep_versions or not (plan.spec and plan.stale_reason):
        return plan
    records = sorted(_records(project, request.asked.name, request.platform), key=lambda record: -record.automatic)
    own = [record for record in records if record.spec.path == plan.choice.path]
    if cutoff := _preferred_cutoff(project, request.asked, plan.spec, own):
        _announce(project, cutoff)
        return replace(plan, as_of=cutoff.date, as_of_is_preferred=True)
    return plan


def _announce(project: Project, cutoff: CutoffDate) -> None:
    effect = "loose requirements get the releases of that date; --as-of today gives the newest"
    project.reporter.note(f"as of {cutoff.date}, {cutoff.evidence}: {effect}")


def _keeps_its_flavor(request: ResolvedRequest, spec: Spec, only: LockRecord) -> bool:
    """Return whether the flavor that the user chose for the project's only lock still holds."""
    asked, flavor = request.asked, flavors_for(request.platform).get(only.flavor)
    return bool(flavor and fits(spec, flavor)) and not (only.automatic or asked.flavor or asked.site or asked.gpu_type)


def _refuse_absent_builds(spec: Spec) -> None:
    """Refuse a pin such as torch==2.3.1+cu124, whose build PyTorch has never made."""
    exact = [hint for hint in spec.hints if hint.exact]
    fitting = fitting_flavors(spec) if exact else []
    if fitting and not any(hint.variant in fitting for hint in exact):
        gpu = min(fitting, key=lambda name: (name == "cpu", name != exact[0].variant[:-1] + name[-1]))
        message = f"PyTorch has no {exact[0].variant} build that meets {exact[0].what} ({exact[0].origin})"
        raise Unsatisfiable(message, f"these pins fit {', '.join(fitting)}: correct the tag, or give --flavor {gpu}")


def _records(project: Project, name: str, platform: Platform) -> Iterator[LockRecord]:
    """Yield the locks that a flavor alone would name, or the one that --name does."""
    for path in sorted(project.settings.envs_dir.glob(f"*/{RECORD_FILE}")):
        with suppress(InputError):  # which matters only if it is the one that is chosen
            record = read_record(LockRecord, path, "", "")
            if path.parent.name == platform.suffixed(name or record.flavor):
                yield record


def _preferred_cutoff(project: Project, request: LockRequest, spec: Spec, own: list[LockRecord]) -> CutoffDate | None:
    """Return the cutoff date for a first lock. A further lock of the spec follows those that there are."""
    if request.as_of or request.upgrade or spec.locked or spec.exclude_newer or is_copy_of(STARTER_SPEC, spec.files[0]):
        return None
    if own:
        return CutoffDate(own[0].as_of, "as in the last lock") if own[0].as_of else None
    return find_cutoff_date(project, spec)


def _ranked_flavors(request: ResolvedRequest, spec: Spec, gpus: Gpus, cutoff: CutoffDate | None) -> list[Choice]:
    limit = firm_cutoff(request, spec)
    if limit and (released := [v for series in SERIES for v in series.releases if release_date(v) <= limit]):
        spec = with_pin(spec, Pin("torch", (f"<={max(released)}",), Origin("--as-of"), requested=False))
    choices = rank_flavors(spec, gpus, limit or (cutoff.date if cutoff else None))
    if request.source == "pypi" and not choices[0].is_named_by_spec:
        return [each for each in choices if is_on_pypi(spec, each.flavor)] or choices
    return choices


def _prefer_locked_flavor(
    project: Project, request: ResolvedRequest, choices: list[Choice], own: list[LockRecord], *, starter: bool
) -> list[Choice]:
    """Put first a flavor that is locked already, unless the spec itself has come to name another."""
    ranks = {each.flavor.name: rank for rank, each in enumerate(choices)}
    locked = sorted((record for record in own if record.flavor in ranks), key=lambda r: (-r.automatic, ranks[r.flavor]))
    if starter and _STARTER_FLAVOR in ranks and not (locked and locked[0].automatic):
        name, evidence = _STARTER_FLAVOR, "the starter's own lock"
    elif not locked:
        return choices
    else:
        name, quiet = locked[0].flavor, replace(project, reporter=Reporter())
        folder = project.settings.envs_dir / request.platform.suffixed(request.asked.name or name)
        evidence = f"the lock in {project.label(folder)}"
        if choices[0].is_named_by_spec and (not locked[0].automatic or plan_flavor(quiet, request, name).stale_reason):
            return choices
    return [Choice(choices[ranks[name]].flavor, evidence), *(each for each in choices if each.flavor.name != name)]
