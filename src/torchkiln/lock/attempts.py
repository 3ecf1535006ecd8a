"""Trying a plan's possibilities in turn: with and without preferences, and under `auto` with other flavors."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from torchkiln.catalog.flavors import Flavor
from torchkiln.lock.auto.flavor import has_modern_code, is_on_pypi
from torchkiln.lock.model import Lock
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.refresh import NoSource, new_lock
from torchkiln.lock.remedy import with_remedy
from torchkiln.lock.torch.advice import fits
from torchkiln.lock.torch.preferences import with_pin, with_preferences
from torchkiln.project.model import Project
from torchkiln.spec.discovery import is_starter
from torchkiln.spec.install_lines import with_install_hints
from torchkiln.spec.model import Pin, Spec
from torchkiln.system.errors import KilnError, Unsatisfiable
from torchkiln.system.text import Origin

_MOST_OTHER_FLAVORS = 3


@dataclass(frozen=True)
class _Failure:
    plan: LockPlan
    spec: Spec
    error: KilnError


def solve_plan(project: Project, plan: LockPlan, work: Path) -> tuple[LockPlan, Lock]:
    """Return the first possibility that can be locked, with its lock. Under `auto` it may be of another flavor."""
    failures: list[_Failure] = []
    for each, spec, stated in _possibilities(project, plan, failures):
        try:
            lock = new_lock(project, each, spec, work)
        except (Unsatisfiable, NoSource) as error:
            failures.append(_Failure(each, spec, error))
            continue
        _say_what_was_followed(project, stated, spec)
        if each.flavor != plan.flavor:
            cause = "; ".join(failures[0].error.message.splitlines()[:3]).replace(":;", ":")
            project.reporter.warn(f"took {each.flavor.name} instead of {plan.flavor.name}: {cause}")
        if each.automatic and not has_modern_code(lock.variant):
            modern = [f.name for f in (plan.flavor, *each.automatic.other_flavors) if has_modern_code(f.variants[0])]
            remedy = f"--flavor {modern[0]} has" if modern else "that needs torch 1.7 or later"
            project.reporter.warn(f"{each.flavor.name} has no code for the A100 or any later GPU; {remedy}")
        return each, lock
    # What fails without any preference is the user's own conflict, and outweighs a source that does not answer.
    conflicts = [each for each in failures if isinstance(each.error, Unsatisfiable)]
    last = max(
        conflicts,
        key=lambda each: (each.plan.flavor == conflicts[0].plan.flavor, -len(each.spec.torch + each.spec.python)),
        default=None,
    )
    if not last:
        raise failures[0].error.cause if isinstance(failures[0].error, NoSource) else failures[0].error
    raise with_remedy(project, last.plan, last.spec, last.error, work)


def _possibilities(project: Project, plan: LockPlan, failures: list[_Failure]) -> Iterator[tuple[LockPlan, Spec, Spec]]:
    """Yield each plan with the spec to solve, and the one that holds all preferences. `failures` grows meanwhile."""
    stated = _stated(project, plan)
    firm = with_preferences(stated, [plan.flavor])
    yield plan, firm, stated
    others = []
    for flavor in islice(_other_flavors(plan, firm, failures), _MOST_OTHER_FLAVORS):
        assert plan.automatic
        others.append(other := plan.automatic.plan_for(flavor))
        yield other, with_preferences(_stated(project, other), [flavor]), stated
    if firm.torch + firm.python != stated.torch + stated.python:
        for each in [plan, *others[:1]]:
            yield each, _stated(project, each), stated


def _stated(project: Project, plan: LockPlan) -> Spec:
    """A README has no say in a lock that was made without it."""
    assert plan.spec
    is_older = plan.keep_versions and plan.existing and plan.existing.record.wider_inputs is None
    return plan.spec if is_older or is_starter(plan.spec.files[0]) else with_install_hints(project, plan.spec)


def _other_flavors(plan: LockPlan, spec: Spec, failures: list[_Failure]) -> Iterator[Flavor]:
    """Yield the flavors that could escape the failures so far."""
    for flavor in plan.automatic.other_flavors if plan.automatic else ():
        error, narrowed = failures[-1].error, spec
        if not isinstance(error, NoSource) and not re.search(r"\btorch|Python|ABI tag", error.detail):
            return
        for demand in re.findall(r"depends? on torch([<>=!~][\d.,*<>=!~]*[\d*])", error.detail)[:1]:
            narrowed = with_pin(spec, Pin("torch", (demand,), Origin("")))
        index_is_silent = any(isinstance(each.error, NoSource) for each in failures)
        if is_on_pypi(narrowed, flavor) if index_is_silent else fits(narrowed, flavor):
            yield flavor


def _say_what_was_followed(project: Project, stated: Spec, solved: Spec) -> None:
    """The GPUs' pin and a lock's list of Pythons have several ranges, and no line to cite."""
    asked = {"torch", *(pin.name for pin in stated.torch)}
    cited = [pin for pin in stated.preferred if len(pin.ranges) == 1 and pin.origin.file]
    cited = [pin for pin in cited if pin.ranges[0] or pin.name not in asked]
    followed = [pin for pin in cited if pin in solved.torch + solved.python]
    if followed:
        project.reporter.note(f"following {', '.join(map(str, followed))}")
    for pin in (pin for pin in cited if pin not in followed):
        project.reporter.note(f"not following {pin}: it does not go with the spec, the flavor or the sources")
