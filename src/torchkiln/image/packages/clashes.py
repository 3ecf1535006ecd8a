"""Packages that would overwrite each other's files, as onnxruntime and onnxruntime-gpu do. Only one is kept."""

import re
import stat
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations

from packaging.utils import canonicalize_name

from torchkiln.image.formats.squashfs.layer import Entry, Layer
from torchkiln.image.manifest import ENVIRONMENT
from torchkiln.image.packages.contents import NOT_THE_PACKAGE, site_packages
from torchkiln.image.plan import BuildPlan
from torchkiln.lock.model import Lock
from torchkiln.spec.rules import matches
from torchkiln.system.errors import InputError
from torchkiln.system.reporter import Reporter
from torchkiln.system.text import brief

_NAMESPACE_BYTES = 1000
"""An __init__.py up to this size may only declare a namespace, which packages share on purpose."""
_IS_TEXT = re.compile(r"/(man|doc|info|conda-meta)/|/(LICENSE|README|COPYING)[^/]*$")
"""No program reads these files."""
_Files = dict[str, dict[str, int]]
"""This has the size of each file, by its top-level module and its path there."""


def settle_clashes(reporter: Reporter, plan: BuildPlan, layers: Mapping[str, Layer]) -> dict[str, tuple[str, ...]]:
    """Return the folders to leave out of each layer, where "" is all of it. Refuse a pair with no clear winner."""
    own = {canonicalize_name(package.name) for package in plan.project.packages} if plan.project else set()
    left_out: dict[str, tuple[str, ...]] = {name: ("",) for name in layers if _package(name) in own}
    for name in left_out:
        reporter.note(f"left out the published {_package(name)}, since the working copy takes its place")
    files = {name: _modules(layer, plan.lock) for name, layer in layers.items() if name not in left_out}
    for pair in combinations(files, 2):
        first, second = (files[name] for name in pair)
        are_rivals = first.keys() == second.keys()
        for module in sorted(first.keys() & second.keys()):
            if not _differ(first[module], second[module]):
                continue
            clash = f"{' and '.join(map(_package, pair))} both install {module}"
            # Unless the two are builds of one thing, a module belongs to the package that is named after it.
            claims = {name: are_rivals or _package(name).startswith(canonicalize_name(module)) for name in pair}
            (low, loser), (high, winner) = sorted(((claims[name], *_rank(name, plan.lock)), name) for name in pair)
            if not claims[winner]:
                reporter.warn(f"{clash} beside their own modules, and the files of {_package(pair[1])} win")
            elif low == high:
                is_named = _package(loser) in plan.lock.record.requested
                remedy = "`torchkiln remove` the other" if is_named else "`torchkiln add` the one that you want"
                raise InputError(f"{clash}, and would overwrite each other's files", f"keep one: {remedy}")
            else:
                reporter.note(f"{clash}, and only that of {_package(winner)} is kept")
                is_whole = are_rivals and loser.startswith("pip:")  # others may need a conda package's libraries
                folder = "" if is_whole else f"{site_packages(plan.lock)}/{module}/"
                left_out[loser] = (*left_out.get(loser, ()), folder)
                del files[loser][module]
    _warn_of_shared_conda_files(reporter, plan.lock, without(layers, left_out))
    return left_out


def _warn_of_shared_conda_files(reporter: Reporter, lock: Lock, layers: Mapping[str, Layer]) -> None:
    """Name each two conda packages that have different files at one path. Neither can go, since others need them."""
    owners: dict[str, tuple[str, Entry]] = {}
    shared: dict[tuple[str, str], list[str]] = {}
    for name in (package.name for package in lock.conda if package.name in layers):
        for entry in layers[name].entries:
            if stat.S_ISDIR(entry.mode) or entry.path.startswith(site_packages(lock)) or _IS_TEXT.search(entry.path):
                continue
            earlier, theirs = owners.get(entry.path, (name, entry))
            if (theirs.size, theirs.target) != (entry.size, entry.target):
                shared.setdefault((earlier, name), []).append(entry.path.removeprefix(f"{ENVIRONMENT}/"))
            owners[entry.path] = name, entry
    for (loser, winner), paths in shared.items():
        problem = f"the conda package {winner} overwrites files of {loser}: {brief(paths, 3)}"
        if all(matches("conda.interchangeable", path) for path in paths):
            reporter.note(f"{problem}; either copy will do")
        else:
            reporter.warn(f"{problem}; `torchkiln why {winner}` says what brings it in")


def without(layers: Mapping[str, Layer], left_out: Mapping[str, tuple[str, ...]]) -> dict[str, Layer]:
    kept = {name: layer for name, layer in layers.items() if "" not in left_out.get(name, ())}
    for name in kept.keys() & left_out.keys():
        entries = [entry for entry in kept[name].entries if not entry.path.startswith(left_out[name])]
        kept[name] = replace(kept[name], entries=entries)
    return kept


def _package(layer_name: str) -> str:
    return layer_name.removeprefix("pip:")


def _modules(layer: Layer, lock: Lock) -> _Files:
    site, found = f"{site_packages(lock)}/", _Files()
    for entry in layer.entries:
        top, _, rest = entry.path.removeprefix(site).partition("/")
        if (
            entry.path.startswith(site)
            and stat.S_ISREG(entry.mode)
            and not rest.endswith(".pyc")
            and not NOT_THE_PACKAGE.match(top)
        ):
            found.setdefault(top, {})[rest] = entry.size
    return {top: sizes for top, sizes in found.items() if top.removesuffix(".py").isidentifier()}


def _differ(one: dict[str, int], other: dict[str, int]) -> bool:
    """Return whether two copies of a module have a file of one name and two sizes."""
    if "__init__.py" not in one.keys() & other.keys():  # a namespace, such as google, belongs to no one package
        return False
    shared = [path for path in one.keys() & other.keys() if one[path] != other[path]]
    return any(not path.endswith("__init__.py") or min(one[path], other[path]) > _NAMESPACE_BYTES for path in shared)


def _rank(name: str, lock: Lock) -> tuple[bool, ...]:
    """Return a key that prefers what the spec names, what torch needs, the build for this flavor, and pip's package."""
    package, is_for_gpu = _package(name), bool({"gpu", "rocm"} & set(name.split("-")))
    return (
        package in lock.record.requested,
        package in lock.record.needs.get("torch", ()),
        is_for_gpu == (lock.variant.vendor != "cpu"),
        name != package,
    )
