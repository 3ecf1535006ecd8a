"""Where to start afresh when no repair is left: with another Python, torch or flavor, or without the preferences.

Each fallback looks at the ends of the search so far, and returns the next attempt or None.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from packaging.version import Version

from torchkiln.catalog.flavors import COMPANIONS, Flavor
from torchkiln.lock.attempt import Attempt, Goal, Solution, Step, first_attempt, verdict
from torchkiln.lock.auto.flavor import is_on_pypi
from torchkiln.lock.conflict import Conflict, Kind
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.torch.advice import fits
from torchkiln.lock.torch.candidates import CandidateSet
from torchkiln.lock.torch.preferences import with_pin, with_preferences
from torchkiln.spec.model import Note, Pin, Spec
from torchkiln.spec.pip_syntax import wheel_identity
from torchkiln.system.text import Origin

Ends = Sequence[Step[Attempt]]

_MOST_OLDER_PYTHONS, _MOST_OTHER_TORCHES, _MOST_OTHER_FLAVORS = 3, 6, 3


def fall_back(ends: Ends) -> Attempt | None:
    """Return the attempt of the first fallback that has one. A solver that is broken ends the search."""
    last = verdict(ends[-1])
    if isinstance(last, Conflict) and last.kind is Kind.BROKEN:
        return None
    if solved(ends):
        return older_python(ends)
    return torch_with_companion(ends) or other_torch(ends) or other_flavor(ends) or drop_preferences(ends)


def older_python(ends: Ends) -> Attempt | None:
    """Step back from the first solution to an older Python, if that spares compiling what has wheels there."""
    (step, solution), *better = solved(ends)
    if better or not step.attempt.selection:
        return None
    torch = step.attempt.choices[0].torch
    older = [each for each in step.attempt.selection.choices if Version(each.python) < Version(torch.python)]
    older.sort(key=lambda each: (each.torch.version != torch.version, -Version(each.python).minor))

    def has_wheel(choice: CandidateSet, name: str) -> bool:
        release = (name, solution.wheels[name])
        wheels = [link.filename for link in solution.files[name] if wheel_identity(link.url) == release]
        return bool(replace(solution.problem.target, python=choice.python).best_wheel(wheels))

    compiled = [name for name in solution.files if any(has_wheel(choice, name) for choice in older)]
    fitting = [choice for choice in older if compiled and all(has_wheel(choice, name) for name in compiled)]
    untried = fitting[len(ends) - 1 - ends.index(step) : _MOST_OLDER_PYTHONS]
    if not untried:
        return None
    why = f"Python {torch.python} has no wheel of {', '.join(f'{name} {solution.wheels[name]}' for name in compiled)}"
    return _with_torch(ends[-1], untried[:1], Goal.LOCK, Note("added", f"python={untried[0].python}", why))


def torch_with_companion(ends: Ends) -> Attempt | None:
    """Take the best torch that has the companion which a package needs. conda-forge has built them only for some."""
    attempt, last = ends[-1].attempt, verdict(ends[-1])
    if not (attempt.selection and isinstance(last, Conflict) and attempt.choices[0].torch.build):
        return None
    lacking = (last.packages & set(COMPANIONS)) - {each.name for each in attempt.choices[0].companions}
    fitting = [choice for choice in attempt.selection.choices if lacking <= {each.name for each in choice.companions}]
    if attempt.goal is Goal.ANY_TORCH or not (lacking and fitting):
        return None
    first, best = attempt.choices[0].torch, fitting[0].torch
    why = f"conda-forge has no {' or '.join(sorted(lacking))} for torch {first.release} on Python {first.python}"
    return _with_torch(
        ends[-1], fitting[:1], Goal.LOCK, Note("chose", f"torch {best.release} on Python {best.python}", why)
    )


def other_torch(ends: Ends) -> Attempt | None:
    """Take, for each variant and Python in turn, the newest torch that the pip packages can live with."""
    last, attempt = ends[-1], ends[-1].attempt
    if not attempt.selection:
        return None
    offered = attempt.selection.choices
    if attempt.goal is Goal.ANY_TORCH and isinstance(last.outcome, Solution):
        version = Version(last.outcome.wheels.get("torch") or str(attempt.choices[0].torch.version))
        chosen = next(choice for choice in attempt.choices if choice.torch.version == version)
        if chosen != offered[0]:
            return _with_torch(last, [chosen], Goal.LOCK)
        # The pip side was not the trouble, so an older torch may help only if conda supplies it.
        if chosen.torch.build and attempt.choices[1:]:
            return _with_torch(last, attempt.choices[1:], Goal.ANY_TORCH)
    own = [end.attempt for end in ends if end.attempt.selection is attempt.selection]
    asked = {choice for each in own if each.goal is Goal.ANY_TORCH for choice in each.choices}
    rest = [choice for choice in offered if choice not in asked]
    if not rest or sum(each.goal is not Goal.ANY_TORCH for each in own) > _MOST_OTHER_TORCHES:
        return None
    alike = [each for each in rest if (each.torch.variant, each.python) == (rest[0].torch.variant, rest[0].python)]
    return _with_torch(last, alike, Goal.ANY_TORCH)


def other_flavor(ends: Ends) -> Attempt | None:
    """Take the next flavor of `auto` that could escape the last failure."""
    failed = failures(ends)
    first, (last, conflict) = failed[0][0], failed[-1]
    automatic, flavors = first.plan.automatic, [attempt.plan.flavor for attempt, _ in failed]
    has_come_round = first.plan.flavor in flavors[1:]  # which only `drop_preferences` brings about
    if not automatic or has_come_round or len(failed) > _MOST_OTHER_FLAVORS:
        return None
    if not (conflict.kind is Kind.NO_SOURCE or conflict.concerns_torch):
        return None
    spec = first.spec
    for name, needed in conflict.ranges:
        spec = with_pin(spec, Pin(name, (needed,), Origin("")))
    can_serve = is_on_pypi if any(each.kind is Kind.NO_SOURCE for _, each in failed) else fits
    ranked = [first.plan.flavor, *automatic.other_flavors]
    flavor = next((each for each in ranked[ranked.index(last.plan.flavor) + 1 :] if can_serve(spec, each)), None)
    return following_preferences(automatic.plan_for(flavor)) if flavor else None


def drop_preferences(ends: Ends) -> Attempt | None:
    """Try the first two flavors again with only the series of the preferred torch, and then with no preference."""
    failed = [attempt for attempt, _ in failures(ends)]
    first, plans = failed[0], list({attempt.plan.name: attempt.plan for attempt in failed}.values())
    assert first.plan.spec
    if first.spec.torch + first.spec.python == first.plan.spec.torch + first.plan.spec.python:
        return None
    tried = [(attempt.plan.name, attempt.spec.torch + attempt.spec.python) for attempt in failed]
    bare = [(plan, plan.spec) for plan in plans[:2] if plan.spec]
    looser = [*((plan, _with_preferred_series(spec, plan.flavor)) for plan, spec in bare), *bare]
    untried = ((plan, spec) for plan, spec in looser if (plan.name, spec.torch + spec.python) not in tried)
    return next((first_attempt(plan, spec) for plan, spec in untried), None)


def _with_preferred_series(spec: Spec, flavor: Flavor) -> Spec:
    for pin in (pin for pin in spec.preferred if pin.name == "torch" and len(pin.ranges) == 1):
        if series := re.fullmatch(r"(==\d+\.\d+)\.[\d*]+", pin.ranges[0]):
            held = with_pin(spec, replace(pin, ranges=(f"{series[1]}.*",)))
            return held if fits(held, flavor) else spec
    return spec


def following_preferences(plan: LockPlan) -> Attempt:
    """Return a plan's first attempt, which follows each preference that its flavor can meet."""
    assert plan.spec
    return first_attempt(plan, with_preferences(plan.spec, [plan.flavor]))


def solved(ends: Ends) -> list[tuple[Step[Attempt], Solution]]:
    """Return the ends that give a lock. The last of them is the best."""
    verdicts = ((end, verdict(end)) for end in ends if end.attempt.goal is not Goal.ANY_TORCH)
    return [(end, outcome) for end, outcome in verdicts if isinstance(outcome, Solution)]


def failures(ends: Ends) -> list[tuple[Attempt, Conflict]]:
    """Return, for each flavor and set of pins that was tried, the conflict of its best torch if it had one."""
    firsts = (next(group) for _, group in groupby(ends, lambda end: (end.attempt.plan.name, end.attempt.spec)))
    return [(end.attempt, outcome) for end in firsts if isinstance(outcome := verdict(end), Conflict)]


def _with_torch(end: Step[Attempt], choices: Sequence[CandidateSet], goal: Goal, *notes: Note) -> Attempt:
    return end.attempt.then(end.outcome, goal, choices=tuple(choices), partition=None, notes=notes)
