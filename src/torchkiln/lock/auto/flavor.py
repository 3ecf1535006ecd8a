"""Ranking the flavors for a spec: by its pins and hints, then by the GPUs at hand, then by what suits most GPUs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date

from packaging.version import Version

from torchkiln.catalog.flavors import Flavor, Series, Variant, flavors_for, release_date, series_for, series_of
from torchkiln.catalog.platforms import DEFAULT_PLATFORM
from torchkiln.lock.torch.advice import conflict_error, fitting_flavors
from torchkiln.lock.torch.candidates import candidate_sets, known_candidates
from torchkiln.lock.torch.preferences import ordered_for_date, with_pin, with_preferences
from torchkiln.spec.model import Hint, Pin, Spec
from torchkiln.system.errors import Unsatisfiable
from torchkiln.system.text import Origin

# cu128 has code for every NVIDIA GPU from the T4 to the B200, and runs under any driver of CUDA 12.
_MOST_USEFUL = ("cu128", "cu126", "cu130", "cu124", "cu121", "cu132", "cu129", "cu118", "cu117", "cu113")


@dataclass(frozen=True)
class Gpus:
    """What is known of the GPUs that the image is for."""

    title: str = ""
    """This is empty if nothing is known."""
    suit: Callable[[Variant, Version], bool] = lambda variant, torch: True
    best: Sequence[str] = ()
    of_a_site: bool = False

    def pin_for(self, flavor: Flavor) -> Pin:
        """Return the releases of a flavor that have code for them."""
        usable = [s for s in flavor.series if any(self.suit(v, s.last) for v in flavor.variants if v in s.variants)]
        return Pin("torch", tuple(f"=={s.last.major}.{s.last.minor}.*" for s in usable), Origin(""), requested=False)


@dataclass(frozen=True)
class Choice:
    flavor: Flavor
    evidence: str
    is_named_by_spec: bool = False


def rank_flavors(spec: Spec, gpus: Gpus, as_of: date | None) -> list[Choice]:
    """Return the flavors to try, best first. All are for one vendor, so that no fallback loses the GPU."""
    firm = with_preferences(spec, list(flavors_for(spec.platform).values()))
    fitting = fitting_flavors(firm)
    if not fitting:
        raise conflict_error(spec, flavors_for(spec.platform)["cpu"], who="PyTorch")
    if fitting == ["cpu"] and not any(hint.variant == "cpu" for hint in spec.hints):
        if (firm.torch, firm.python) != (spec.torch, spec.python):  # a README's pins give way to having a GPU
            return rank_flavors(replace(spec, preferred=[]), gpus, as_of)
        pins = " and ".join(str(pin) for pin in spec.torch + spec.python if any(pin.ranges))
        message = f"{pins} has no GPU build for {spec.platform.name}"
        raise Unsatisfiable(message, "loosen that (`torchkiln flavors` shows the ranges), or ask for --flavor cpu")
    ranked: dict[str, Choice] = {}
    for choice in _by_evidence(firm, fitting, gpus, as_of):
        ranked.setdefault(choice.flavor.name, choice)
    choices = list(ranked.values())
    if gpus.title and (gpus.of_a_site or choices[0].flavor.vendor != "cpu"):
        suited = [each for each in choices if suits(firm, each.flavor, gpus)]
        if not suited and firm.torch != spec.torch:  # a README's torch gives way to the GPU
            return rank_flavors(replace(spec, preferred=[p for p in spec.preferred if p.name == "python"]), gpus, as_of)
        if suited and suited[0] != choices[0]:
            suited[0] = Choice(suited[0].flavor, gpus.title)
        choices = suited or choices
    return [each for each in choices if each.flavor.vendor == choices[0].flavor.vendor]


def is_on_pypi(spec: Spec, flavor: Flavor) -> bool:
    releases = (choice.torch.release for choice in candidate_sets(known_candidates(flavor), spec))
    return any((series := series_of(each, spec.platform)) and series.pypi in flavor.variants for each in releases)


def has_modern_code(variant: Variant) -> bool:
    """Return whether it can use an A100, which CUDA could from 11 on."""
    return not variant.cuda or Version(variant.cuda).major >= 11


def lacks_volta(spec: Spec, flavor: Flavor) -> bool:
    """Return whether the newest torch within the pins is a CUDA build that is known to have no code for a V100."""
    newest = (choice.torch for choice in candidate_sets(known_candidates(flavor), spec)[:1])
    code = [name for torch in newest for name in torch.variant.architectures(torch.release)]
    return flavor.vendor == "nvidia" and flavor.platform == DEFAULT_PLATFORM and bool(code) and "sm_70" not in code


def suits(spec: Spec, flavor: Flavor, gpus: Gpus) -> bool:
    narrowed = with_pin(spec, gpus.pin_for(flavor))
    return flavor.vendor != "cpu" and bool(candidate_sets(known_candidates(flavor), narrowed))


def _by_evidence(spec: Spec, fitting: list[str], gpus: Gpus, as_of: date | None) -> Iterator[Choice]:
    offers = [*_by_age(spec, as_of), (gpus.best, gpus.title)]
    offers.append((_MOST_USEFUL, "what suits most GPUs in use, since nothing names one"))
    offers.append(
        (sorted(fitting, key=lambda name: (name == "cpu", name == "rocm")), "the pins, which few flavors fit")
    )
    for hint in sorted(spec.hints, key=lambda hint: (not hint.binding, hint.weak, hint.variant == "cpu")):
        for name in _nearest(hint, fitting):
            yield Choice(
                flavors_for(spec.platform)[name], f"{hint.what} ({hint.origin})", is_named_by_spec=not hint.weak
            )
    for names, evidence in offers:
        yield from (Choice(flavors_for(spec.platform)[name], evidence) for name in names if name in fitting)


def _by_age(spec: Spec, as_of: date | None) -> Iterator[tuple[Sequence[str], str]]:
    """Yield the flavors of the torch that the pins or the date lead to, and then of each later allowed one."""
    possible = candidate_sets(known_candidates(flavors_for(spec.platform)["cpu"]), spec)
    newest = {each.name: each.release for each in known_candidates(flavors_for(spec.platform)["cpu"])}
    caps = [pin for pin in spec.torch if pin.ranges and not pin.allows(newest[pin.name])]
    best = (ordered_for_date(possible, as_of) if as_of else possible)[:1]
    series = series_of(best[0].torch.release, spec.platform) if best else None
    if not (series and (as_of or caps)):
        return
    cap = max(reversed(caps), key=lambda pin: pin.name == "torch", default=None)
    is_capped = cap and series_of(possible[0].torch.release, spec.platform) is series
    # A capped torch with no other sign was installed from PyPI, whose wheel is of one variant.
    from_pypi = [([series.pypi.name], f"PyPI's build of {cap}")] if is_capped and series.pypi.cuda else []
    yield from from_pypi if has_modern_code(series.pypi) else ()
    for each in (later for later in series_for(spec.platform) if later.last >= series.last):
        if any(choice.torch.release in each.releases for choice in possible):
            torch = str(cap) if is_capped else f"torch {each.last.major}.{each.last.minor}"
            is_of_its_time = as_of and not is_capped and each is series and release_date(each.releases[0]) <= as_of
            yield _usual_variants(each), f"{torch}, as of {as_of}" if is_of_its_time else f"{torch} and the GPUs in use"
    yield from from_pypi


def _nearest(hint: Hint, fitting: list[str]) -> list[str]:
    """Return the flavors of the hinted variant, or else the nearest of its major version."""
    exact = [name for name in fitting if Variant(name).runs(hint.variant)]
    near = [name for name in fitting if Variant(name).cuda and name[:-1] == hint.variant[:-1]]
    return exact or sorted(near, key=lambda name: abs(int(name[-1]) - int(hint.variant[-1])))[:1]


def _usual_variants(series: Series) -> list[str]:
    """Return a series' variants, led by PyPI's unless that is too old for today's GPUs or needs the newest driver."""
    newest_first = [variant.name for variant in reversed(series.variants) if variant.cuda and has_modern_code(variant)]
    ordered = sorted(newest_first, key=lambda name: _MOST_USEFUL.index(name) if name in _MOST_USEFUL else 99)
    return sorted(ordered, key=lambda name: name != series.pypi.name or name >= "cu130")
