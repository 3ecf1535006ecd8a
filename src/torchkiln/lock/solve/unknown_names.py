"""Telling when the packages cannot be solved only because some of their names do not exist."""

import re
import sys
from difflib import get_close_matches
from functools import partial

from torchkiln.lock.solve.other_indexes import OtherIndexes
from torchkiln.spec.model import Spec
from torchkiln.spec.rules import COMMON, MODULES
from torchkiln.system.errors import Unsatisfiable
from torchkiln.system.tasks import in_parallel


def blame_unknown_names(others: OtherIndexes, spec: Spec, error: Unsatisfiable) -> None:
    """Raise an error that has all such names, where the solver stops at the first."""
    if not re.search(r"was not found in the package registry|there are no versions of", error.detail):
        return
    items = [item for item in spec.pip if item.name and not item.url and not item.marker]
    listed = in_parallel([partial(_is_listed, others, item.name) for item in items], 8)
    if unknown := [item for item, is_listed in zip(items, listed, strict=True) if not is_listed]:
        names = ", ".join(f"{item.name} ({item.origin})" for item in unknown)
        raise Unsatisfiable(f"no index has {names}", "; ".join(_remedy(item.name) for item in unknown)) from error


def _is_listed(others: OtherIndexes, name: str) -> bool:
    return any(others.files_of(name))


def _remedy(name: str) -> str:
    if name in sys.stdlib_module_names:
        return f"remove {name}, which is part of Python"
    packages = {module.lower().replace("_", "-"): package for module, package in MODULES.items()}
    meant = packages.get(name) or next(iter(get_close_matches(name, [*COMMON, *MODULES.values()], 1, 0.8)), "")
    return f"write {meant} for {name}" if meant else f"correct {name}, or add the index or the address that has it"
