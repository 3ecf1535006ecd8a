"""The names of GPU architectures, and which compiled code runs on which GPU.

Machine code is named sm_80 or gfx90a. PTX, which the driver compiles when it is loaded, is named compute_80.
"""

import re
from collections.abc import Iterable, Sequence

from packaging.version import Version

from torchkiln.catalog.flavors import Variant
from torchkiln.system.errors import InputError

# By the names that sites give their GPU types. The first pattern that matches counts.
_MODELS = {
    r"k80": "sm_37",
    r"p100": "sm_60",
    r"p40|1080": "sm_61",
    r"v100": "sm_70",
    r"(?<![a-z])t4|2080": "sm_75",
    r"a100(?!0)|a30(?!0)": "sm_80",
    r"a40|a10|a[56]000|3090": "sm_86",
    r"l4|4090": "sm_89",
    r"h[12]00": "sm_90",
    r"b200": "sm_100",
    r"50[789]0": "sm_120",
    r"mi[56]0": "gfx906",
    r"mi100": "gfx908",
    r"mi2[15]0": "gfx90a",
    r"mi3[02][05]": "gfx942",
}
_NUMBERS = (35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120, 121)
_OLDEST_IN_USE = 70
PTX = "+PTX"


def architecture_of(model: str) -> str:
    return next((gpu for pattern, gpu in _MODELS.items() if re.search(pattern, model.lower())), "")


def vendor_of(architecture: str) -> str:
    return "amd" if architecture.startswith("gfx") else "nvidia"


def number_of(architecture: str) -> int:
    return int(re.findall(r"\d+", architecture)[0])


def in_order(architectures: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(architectures), key=lambda name: (name.startswith("compute"), number_of(name), name)))


def runs_on(code: Iterable[str], gpu: str) -> bool:
    """Machine code also runs on later GPUs of its major version, and PTX on any later one. sm_90a and AMD's do not."""

    def runs(name: str) -> bool:
        if "amd" in (vendor_of(name), vendor_of(gpu)):
            return name == gpu
        built, has = number_of(name), number_of(gpu)
        if name.endswith("a"):
            return built == has
        return built <= has and (built // 10 == has // 10 or bool(re.fullmatch(r"compute_\d+", name)))

    return any(map(runs, code))


def parse_targets(text: str, where: str) -> tuple[str, ...]:
    """Read a list such as `sm_80,9.0+PTX` or `a100`, and give each target in the form sm_90+PTX."""
    targets = []
    for word in re.findall(r"[^,;\s]+", text):
        name = word.lower().removesuffix(PTX.lower())
        found = re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)", name)
        if found and int(found[1] + found[2]) in _NUMBERS:
            target = f"sm_{''.join(found.groups())}"
        else:
            target = name if re.fullmatch(r"gfx\d{1,2}[0-9a-f]{2}", name) else "" if found else architecture_of(name)
        if not target:
            hint = "write an architecture (sm_80, 8.0, gfx90a) or a model (a100), and several with commas"
            raise InputError(f"{where} names no GPU that is known: {word!r}", hint)
        with_ptx = vendor_of(target) == "nvidia" and (name != word.lower() or name.startswith("compute"))
        targets.append(target + PTX * with_ptx)
    return in_order(target for target in targets if target + PTX not in targets)


def can_compile(variant: Variant, target: str) -> bool:
    return vendor_of(target) == variant.vendor and (not variant.cuda or number_of(target) in variant.nvcc_targets)


def default_targets(variant: Variant, torch: Version) -> tuple[str, ...]:
    """Return the first architecture of each generation that this torch supports, with PTX for the newest."""
    known: Sequence[str] = variant.architectures(torch)
    if variant.rocm:
        return tuple(name for name in ("gfx908", "gfx90a", "gfx942") if name in known or not known)
    numbers = list(map(number_of, known)) or [n for n in (70, 75, 80, 90, 100, 120) if n in variant.nvcc_targets]
    firsts = {number // 10: number for number in reversed(numbers) if number >= _OLDEST_IN_USE}
    *older, newest = (f"sm_{number}" for number in sorted(firsts.values()))
    return (*older, newest + PTX)
