"""Why pins do not fit a flavor, and which flavors they do fit."""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace

from packaging.version import Version

from torchkiln.catalog.flavors import FLAVORS, Flavor, Variant, flavors_for
from torchkiln.lock.torch.candidates import Candidate, allows_python, candidate_sets, known_candidates
from torchkiln.project.request import naming_options
from torchkiln.spec.model import Pin, Spec
from torchkiln.spec.rules import matches
from torchkiln.system.errors import Unsatisfiable


def blockers(spec: Spec, flavor: Flavor) -> list[str]:
    """Return what rules the flavor out, whichever torch it has."""
    causes = [
        f"{hint.what} is compiled for {hint.variant}, not {flavor.name} ({hint.origin})"
        for hint in spec.hints
        if hint.binding and not any(variant.runs(hint.variant) for variant in flavor.variants)
    ]
    if flavor.is_absent:
        causes.append(f"PyTorch has no {flavor.name} build for {flavor.platform.name}")
    if flavor.vendor == "cpu":
        gpu_only = [item for item in spec.pip if matches("pip.gpu_sources", item.name)]
        causes += [f"{item.name} needs a GPU build of torch ({item.origin})" for item in gpu_only]
    return causes


def fits(spec: Spec, flavor: Flavor) -> bool:
    return not blockers(spec, flavor) and bool(candidate_sets(known_candidates(flavor), spec))


def fitting_flavors(spec: Spec) -> list[str]:
    """Return the flavors that fit, led by those that the file hints at. Single ROCm variants are left to `rocm`."""
    hinted = [hint.variant for hint in spec.hints if hint.variant in FLAVORS]
    names = dict.fromkeys(hinted + [name for name in FLAVORS if not Variant(name).rocm])
    return [name for name in names if fits(spec, flavors_for(spec.platform)[name])]


def conflict_error(spec: Spec, flavor: Flavor, detail: str = "", who: str = "") -> Unsatisfiable:
    """Return an error that gives every reason why the pins do not fit the flavor."""
    candidates = known_candidates(flavor)
    causes, where = blockers(spec, flavor), f" for {flavor.platform.name}" if flavor.platform.suffix else ""
    if not (flavor.is_absent or candidate_sets(candidates, spec)):
        causes += shortfalls(spec, candidates, (who or flavor.name) + where)
    causes += overridden(spec, flavor)
    others = fitting_flavors(spec)
    # In place of an absent flavor, the one with the most releases is the likeliest to serve.
    releases = {name: len(flavors_for(spec.platform)[name].series) * flavor.is_absent for name in others}
    gpu_first = sorted(others, key=lambda name: (name == "cpu", -releases[name]))
    hint = (
        f"these pins fit {', '.join(others)}: torchkiln build {naming_options('', gpu_first[0], flavor.platform)}"
        if others
        else _matching_companion(spec)
        or "no flavor fits all of these pins; loosen one (`torchkiln flavors` shows the ranges)"
    )
    return Unsatisfiable("\n".join(causes), hint, detail)


def _matching_companion(spec: Spec) -> str:
    """Return the change to one companion's pin that makes the others fit, if there is one."""
    for pin in (pin for pin in spec.torch if pin.name != "torch" and any(pin.ranges)):
        loose = replace(spec, torch=[replace(each, ranges=("",)) if each is pin else each for each in spec.torch])
        for choice in candidate_sets(known_candidates(flavors_for(spec.platform)["cpu"]), loose)[:1]:
            for candidate in (each for each in choice.candidates if each.name == pin.name):
                return f"change {pin} to {pin.name}=={candidate.release}, which goes with torch {choice.torch.release}"
    return ""


def shortfalls(spec: Spec, candidates: Sequence[Candidate], who: str) -> Iterator[str]:
    """Yield each pin that no candidate meets; failing that, the pins that do not go together."""
    alone = True
    matched = {candidate for choice in candidate_sets(candidates, Spec()) for candidate in choice.candidates}
    for pin in spec.torch:
        releases = sorted({candidate.release for candidate in candidates if candidate.name == pin.name})
        usable = sorted({candidate.release for candidate in matched if candidate.name == pin.name})
        if (pin.requested or pin.name == "torch") and not any(map(pin.allows, releases)):
            alone = False
            yield f"{who} has no {pin}" + (f"; {_choices(pin, usable)}" if usable else "")
    pythons = sorted({Version(candidate.python) for candidate in candidates if candidate.name == "torch"})
    for pin in spec.python:
        if not any(allows_python(pin, str(python)) for python in pythons):
            alone = False
            yield f"{who} has no torch for {pin}; {_span('its Pythons', pythons)}"
    if alone:
        yield f"{who} has no one release that meets {' and '.join(map(str, spec.python + spec.torch))}"
        for pin in (pin for pin in spec.torch if pin.name == "torch"):
            newest = candidate_sets(candidates, Spec(torch=[pin]))[:1]
            if newest and any(pin.ranges):
                family = ", ".join(f"{candidate.name} {candidate.release}" for candidate in newest[0].candidates)
                served = sorted({Version(o.python) for o in candidates if o.version == newest[0].torch.version})
                yield f"{family} go together, on Python {served[0]} to {served[-1]}"


def _choices(pin: Pin, releases: Sequence[Version]) -> str:
    """Describe the range of the releases or, if the pin falls into a gap, the nearest on either side."""
    for text in re.findall(r"==(\d+(?:\.\d+)*)", "".join(pin.ranges))[:1]:
        if 0 < (place := bisect(releases, Version(text))) < len(releases):
            return f"the nearest are {releases[place - 1]} and {releases[place]}"
    return _span("its builds", releases)


def _span(what: str, versions: Sequence[Version]) -> str:
    return f"{what} start at {versions[0]} and end at {versions[-1]}" if versions else "it has none"


def overridden(spec: Spec, flavor: Flavor) -> list[str]:
    """Return where the file asks for another variant than the flavor's."""
    names = [variant.name for variant in flavor.variants]
    first = {hint.variant: hint for hint in reversed(spec.hints) if not (hint.binding or hint.weak)}
    if any(name in first for name in names):
        return []
    return [f"the file asks for {_spelled(name)} ({hint.origin})" for name, hint in first.items()]


def _spelled(name: str) -> str:
    variant = Variant(name)
    return f"CUDA {variant.cuda}" if variant.cuda else f"ROCm {variant.rocm}" if variant.rocm else "a CPU build"
