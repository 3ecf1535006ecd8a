"""Why an attempt failed, as a value. No other module reads the text of uv's and conda-lock's failures."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from enum import Enum, auto

from packaging.utils import canonicalize_name

from torchkiln.net.mirrors import MIRROR_HINT
from torchkiln.net.urls import redact
from torchkiln.spec.model import PipItem
from torchkiln.system.errors import KilnError, ToolFailed, Unavailable, Unsatisfiable
from torchkiln.system.process import ProcessResult

_TOO_NEW = re.compile(
    r"`([\w.-]+)` was filtered by `exclude-newer[^\n]*?(?:requested version, \S+ was published at ([\d-]{10})[^\n]*)?$",
    re.MULTILINE,
)
_UNBUILT = re.compile(r"Failed to (?:download and )?build `(?:([\w.-]+)==([^`]+)|(?:[\w.-]+ @ )?(file:[^`]+))`")
_RANGE = r"[<>=!~][\d.,*<>=!~]*[\d*]"
_ABOUT_TORCH = re.compile(r"\btorch|Python|ABI tag")
_MOST_CHARACTERS = 1500


class Kind(Enum):
    NO_SOURCE = auto()
    """No source has a torch of the flavor within the pins."""
    REFUSED = auto()
    """The spec cannot go with this torch or this Python, whatever the solvers say."""
    CONDA = auto()
    SECOND_TORCH = auto()
    """The conda `packages` bring in conda's own torch beside the wheel."""
    BEYOND_LIMITS = auto()
    """conda took versions outside the `ranges` that the pip side allows."""
    BOTH_SIDES = auto()
    """conda brought in a package that pip is to take from an address."""
    PIP = auto()
    UNFINISHED = auto()
    """uv lacked a download or some metadata, which is now at hand."""
    BROKEN = auto()
    """uv failed for another reason than the pins."""


@dataclass(frozen=True)
class Conflict:
    kind: Kind
    error: KilnError
    """The user sees this if no repair helps. Its `detail` is the solver's own text."""
    packages: frozenset[str] = frozenset()
    """Every package that takes part is among these words."""
    ranges: tuple[tuple[str, str], ...] = ()
    """These packages would have to be within these ranges."""
    concerns_torch: bool = False
    """This says whether another torch or Python might help."""
    too_new: Mapping[str, date | None] = field(default_factory=dict)
    """The cutoff hid these packages' releases. uv gives a date only for a version that is pinned."""
    needed_by_torch: frozenset[str] = frozenset()
    refusing_extra: tuple[str, str] | None = None
    """This package has a `torch` extra with this requirement."""
    unbuilt: tuple[str, str] | None = None
    """uv could not build this name and version, or this file address, to read its metadata."""
    lacks_a_name: bool = False
    without_wheel: tuple[tuple[str, str], ...] = ()
    """These names and versions have wheels, but none for the target."""
    glibcs: tuple[str, ...] = ()
    """Some conda packages need at least these versions of glibc."""
    has_remedy: bool = False
    """This says whether the error's hint already names the change to make."""


class CondaConflict(Unsatisfiable):
    """conda-lock found no solution."""

    def __init__(self, conflict: Conflict) -> None:
        super().__init__(conflict.error.message, conflict.error.hint, conflict.error.detail)
        self.conflict = conflict


def read_uv_failure(done: ProcessResult, items: Sequence[PipItem]) -> Conflict:
    """Return what a failed run of uv says. The error names the `items` that take part."""
    text = re.sub(r"(?m)^\s*(error|cause): ", "", redact(done.stderr)).strip()
    words = frozenset(re.findall(r"[a-z0-9][\w.-]*\w", text.lower()))
    named = [f"{i.name}{i.specifier} ({i.origin})" for i in items if i.name in words and i.origin.file]
    error = _uv_error(done, text, f": {', '.join(named[:6])}" if named else "")
    reasons, unbuilt = error.detail, _UNBUILT.search(done.stderr)
    extras = re.findall(rf"([\w.-]+)\[(?:py)?torch\]\S* depends on (torch{_RANGE})", reasons)
    return Conflict(
        Kind.PIP if isinstance(error, Unsatisfiable) else Kind.BROKEN,
        error,
        packages=words,
        ranges=tuple(re.findall(rf"depends? on (torch)({_RANGE})", reasons)[:1]),
        concerns_torch=bool(_ABOUT_TORCH.search(reasons)),
        too_new={name: date.fromisoformat(when) if when else None for name, when in _TOO_NEW.findall(done.stderr)},
        needed_by_torch=frozenset(re.findall(r"\btorch(?:==\S+)? depends? on ([\w.-]+)", reasons)),
        refusing_extra=extras[0] if extras else None,
        unbuilt=(unbuilt[3] or canonicalize_name(unbuilt[1]), unbuilt[2] or "") if unbuilt else None,
        lacks_a_name=bool(re.search(r"was not found in the package registry|there are no versions of", reasons)),
        without_wheel=tuple(re.findall(r"Wheels are available for `([\w.-]+)` \(v([^)]+)\)", reasons)),
    )


def _uv_error(done: ProcessResult, text: str, involved: str) -> KilnError:
    end = text[-_MOST_CHARACTERS:]
    if re.search(r"index.* could not be queried|\b40[13] (Unauthorized|Forbidden)", text):
        return Unavailable(f"your PyPI mirror refuses us{involved}", "check its token or password", end)
    if "No solution found" in text or "conflicting URLs" in text:
        reasons = text.removeprefix("No solution found when resolving dependencies").strip().lstrip(":").strip()
        reasons = re.sub(r"(?s)\s*hint: .*`--.*", "", reasons)  # advice about uv's own options
        message = f"the pip packages cannot be installed together{involved}"
        return Unsatisfiable(message, "correct the name, or loosen or remove a pin", reasons[-_MOST_CHARACTERS:])
    if re.search(r"\b404 Not Found", text):
        return Unsatisfiable(f"a file that the pip packages need is not there{involved}", "correct its address", end)
    if re.search(r"Failed to fetch|Request failed|error sending request", text):
        return Unavailable(f"a package index does not answer{involved}", MIRROR_HINT, end)
    tail = "\n".join(line[:300] for line in redact(done.tail).splitlines())
    return ToolFailed("uv could not solve the pip packages", "", tail)


def read_conda_lock_failure(done: ProcessResult) -> KilnError:
    """Return the error for a failed run of conda-lock. It is a `CondaConflict` if the pins are the cause."""
    output = done.stdout + done.stderr
    # conda-lock shows the solver's JSON log, and then a traceback of its own.
    logged = [json.loads(message) for message in re.findall(r'"message": (".*"),?$', output, re.MULTILINE)]
    lines = max(logged, key=len, default=output.partition("Traceback")[0] or done.tail).strip().splitlines()
    if '"solver_problems"' in output:
        # The top of the solver's tree names the packages that clash; the rest lists every build it tried.
        top = [line.strip()[:200] for line in lines if re.match(r"\s*[├└]", line)]
        reasons = "\n".join(top[:20] + [line for line in top[20:] if "__glibc" in line][:1] or lines[:20])
        conflict = Conflict(
            Kind.CONDA,
            Unsatisfiable("the conda packages cannot be installed together", "loosen or remove a pin", reasons),
            packages=frozenset(re.findall(r"[a-z_][\w.+]*(?:-[a-z][\w.+]*)*", reasons)),
            concerns_torch=bool(_ABOUT_TORCH.search(reasons)),
            glibcs=tuple(re.findall(r"__glibc >=(2\.\d+)", reasons)),
        )
        return CondaConflict(conflict)
    if re.search(r"Download error|Transfer finalized|[Ss]ubdir .* not loaded", output):
        return Unavailable("conda-lock could not read the channels", MIRROR_HINT, "\n".join(lines[:3]))
    return ToolFailed(f"conda-lock failed with exit code {done.code}", "", "\n".join(lines[-12:]))
