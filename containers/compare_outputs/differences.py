"""How two sets of named tensors and values differ. A tolerance applies only to numbers that are not whole."""

import math
from fnmatch import fnmatchcase
from typing import NamedTuple

from tensors import Tensor

_ELEMENTS_AT_ONCE = 1 << 22
_LONGEST_VALUE = 60


class Tolerance(NamedTuple):
    rtol: float
    atol: float

    def allowed(self, original):
        return self.atol + self.rtol * abs(original)


def differences(original, replayed, tolerance, ignore):
    """Yield the name of each value that is not exactly the same, how it differs, and whether that is tolerated."""
    for name in {**original, **replayed}:
        if any(fnmatchcase(name, pattern) for pattern in ignore):
            continue
        if name not in original or name not in replayed:
            found = {"how": f"only in the {'original' if name in original else 'replay'}"}
        else:
            found = _difference(original[name], replayed[name], tolerance)
        if found:
            yield {"name": name or "(all)", "tolerated": False, **found}


def _difference(a, b, tolerance):
    if isinstance(a, Tensor) and isinstance(b, Tensor) and str(a) == str(b):
        return None if 0 in a.shape or a.has_the_bytes_of(b) else _tensor_difference(a, b, tolerance)
    kinds = {type(a), type(b)}
    if kinds <= {int, float} and float in kinds:
        if a == b or (math.isnan(a) and math.isnan(b)):
            return None
        if math.isfinite(a - b):
            gap = abs(a - b)
            return {"how": f"{a} became {b}", "largest": gap, "tolerated": gap <= tolerance.allowed(a)}
    return None if len(kinds) == 1 and a == b else {"how": f"{_short(a)} became {_short(b)}"}


def _tensor_difference(a, b, tolerance):
    try:
        rows = a.as_torch(), b.as_torch()
    except (AttributeError, ImportError):
        return {"how": f"its bytes differ, and this image's torch cannot read {a.dtype} to say by how much"}
    unequal = beyond = largest = 0
    for x, y in zip(*(row.split(_ELEMENTS_AT_ONCE) for row in rows)):
        is_whole = not (x.is_floating_point() or x.is_complex())
        wide = [each.cdouble() if each.is_complex() else each.double() for each in (x, y)]
        differs = x != y if is_whole else (wide[0] != wide[1]) & ~(wide[0].isnan() & wide[1].isnan())
        gaps = (wide[0] - wide[1])[differs].abs()
        within = (gaps <= tolerance.allowed(wide[0][differs])) & gaps.isfinite()
        unequal += len(gaps)
        beyond += len(gaps) if is_whole else int((~within).sum())
        if len(gaps):
            largest = max(largest, float(gaps.max()) if gaps.isfinite().all() else math.inf)
    if not unequal:
        return None
    amount = f"by up to {largest:.3g}" if math.isfinite(largest) else "some by being NaN or infinite"
    how = f"{beyond or unequal} of {len(rows[0])} elements differ, {amount}"
    return {"how": how, "largest": largest if math.isfinite(largest) else None, "tolerated": not beyond}


def _short(value):
    text = str(value) if isinstance(value, Tensor) else ascii(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
