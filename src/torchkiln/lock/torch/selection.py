"""Finding the source to take torch from."""

from dataclasses import dataclass, replace
from datetime import date

from torchkiln.catalog.flavors import Flavor, unknown_flavor
from torchkiln.conda.channels import Channels
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.torch import advice
from torchkiln.lock.torch.candidates import CandidateSet, candidate_sets, with_allowed_hashes
from torchkiln.lock.torch.preferences import ordered_for_date
from torchkiln.lock.torch.sources import TITLES, list_candidates
from torchkiln.net.mirrors import MIRROR_HINT
from torchkiln.net.urls import redact
from torchkiln.project.model import Project
from torchkiln.spec.model import Spec
from torchkiln.spec.rewrite import COMMUNITY
from torchkiln.system.errors import KilnError, Unavailable, Unsatisfiable
from torchkiln.system.text import brief


@dataclass(frozen=True)
class Selection:
    source: str
    choices: list[CandidateSet]
    silent: list[str]
    """These say what went wrong with each better source that did not answer."""


def select_source(project: Project, spec: Spec, plan: LockPlan, channels: Channels) -> Selection:
    """Return the first source that answers and has a build within the pins."""
    flavor, source, as_of = plan.flavor, plan.source, None if plan.as_of_is_preferred else plan.as_of
    if advice.blockers(spec, flavor):
        raise advice.conflict_error(spec, flavor)
    bound = {hint.variant for hint in spec.hints if hint.binding}
    outcomes: list[str] = []
    silent: list[str] = []
    listed_any, mismatch = False, None
    for name in TITLES if source == "auto" else [source]:
        try:
            with project.reporter.stage(f"Asking {TITLES[name]} for {flavor.name} builds"):
                candidates = list_candidates(project, name, flavor, channels, as_of)
        except Unavailable as error:
            silent.append(f"{TITLES[name]}: {error.message}")
            outcomes.append(silent[-1])
            continue
        listed_any |= bool(candidates)
        if name == "pytorch" and flavor.listed and not (candidates or as_of):
            # A proxy's refusal looks just like the 403 with which this index says "not here".
            silent.append(f"{TITLES[name]}: {redact(project.settings.torch_index)} lists no {flavor.name} torch")
            outcomes.append(silent[-1])
            continue
        usable = [candidate for candidate in candidates if all(map(candidate.variant.runs, bound))]
        pinned = _without_boilerplate(spec, plan) if name == COMMUNITY else spec
        if found := candidate_sets(with_allowed_hashes(usable, spec), pinned):
            return Selection(name, _best_first(found, plan), silent)
        if unhashed := candidate_sets(usable, spec):
            mismatch = mismatch or _hash_mismatch(spec, flavor, unhashed[0])
            continue
        nothing = [f"{TITLES[name]} has no {flavor.name} build" + (f" as of {as_of}" if as_of else "")]
        outcomes += advice.shortfalls(spec, candidates, f"{flavor.name} on {TITLES[name]}") if candidates else nothing
    if not flavor.listed and not listed_any:
        raise unknown_flavor(flavor.name, "\n".join(outcomes))
    raise mismatch or _failure(spec, flavor, source, outcomes, silent)


def _without_boilerplate(spec: Spec, plan: LockPlan) -> Spec:
    """Return the spec without a torchaudio that only the README names, as most do whether they need it or not.

    conda-forge has it only for recent releases, so it would take an old project away from its torch.
    """
    hinted = [pin for pin in plan.spec.preferred if pin.name == "torchaudio"] if plan.spec else []
    return replace(spec, torch=[pin for pin in spec.torch if pin not in hinted])


def _best_first(choices: list[CandidateSet], plan: LockPlan) -> list[CandidateSet]:
    """Return the choices led by the old lock's torch and Python. The others go by the cutoff date."""
    previous = plan.previous
    if previous and "torch" in plan.upgraded:
        return sorted(choices, key=lambda choice: choice.python != previous.python_series)
    choices = ordered_for_date(choices, plan.as_of or date.today())
    if not previous:
        return choices
    old = previous.record.variant, previous.record.torch["torch"].partition("+")[0], previous.python_series
    return sorted(
        choices, key=lambda c: (c.torch.variant.name != old[0], str(c.torch.release) != old[1], c.python != old[2])
    )


def _hash_mismatch(spec: Spec, flavor: Flavor, best: CandidateSet) -> KilnError:
    build = next(each for each in best.candidates if not with_allowed_hashes([each], spec))
    pin = next(pin for pin in spec.torch if pin.name == build.name and pin.hashes)
    found = f"{build.link.filename} has sha256:{build.link.sha256}" if build.link else "conda's build is another file"
    message = f"no {flavor.name} build of {pin} has {brief(list(pin.hashes), 3)}; {found}"
    return Unsatisfiable(message, "take the flavor that the hashes are for, or remove them from that line")


def _failure(spec: Spec, flavor: Flavor, source: str, outcomes: list[str], silent: list[str]) -> KilnError:
    if flavor.listed and not advice.fits(spec, flavor):
        return advice.conflict_error(spec, flavor, "\n".join(silent))
    if silent:
        return Unavailable("\n".join([f"no source gave a {flavor.name} torch; tried:", *outcomes]), MIRROR_HINT)
    hint = (
        "loosen the pins"
        if source == "auto"
        else "loosen the pins, or let every source be tried: --source auto --upgrade"
    )
    return Unsatisfiable("\n".join(outcomes), hint)
