"""The date on which a repository's dependencies were last known to work."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from torchkiln.catalog.flavors import SERIES, release_date
from torchkiln.project.model import Project
from torchkiln.spec.discovery import BLANK_SPEC, is_copy_of
from torchkiln.spec.model import Spec
from torchkiln.spec.rules import pypi_name
from torchkiln.system import process
from torchkiln.system.assets import STARTER
from torchkiln.system.errors import Unavailable
from torchkiln.system.tasks import in_parallel

_RECENT = timedelta(days=183)
_MOST_LOOKUPS, _FEW = 30, 2
_LOG = ("log", "--no-show-signature", "--no-color", "--no-ext-diff", "--no-textconv", "--date=short")
# A release's wheels can come some days after its first file.
_UPLOADING = timedelta(days=14)


@dataclass(frozen=True, order=True)
class CutoffDate:
    date: date
    evidence: str


def find_cutoff_date(project: Project, spec: Spec) -> CutoffDate | None:
    """Return when the dependencies were written, or else the date of the newest exact pin, unless that is recent."""
    if is_copy_of(BLANK_SPEC, spec.files[0]) and (of_code := date_of_old_code(project)):
        return of_code
    committed, is_shallow = _last_written(spec)
    when = committed if committed and not is_shallow else max(_dates_of_pins(project, spec), default=committed)
    if is_shallow and when is committed:
        project.reporter.note(
            f"this clone is shallow, so {spec.label} may be older than it seems: git fetch --unshallow"
        )
    return _unless_recent(when)


def date_of_old_code(project: Project) -> CutoffDate | None:
    """Return the date of the last commit to a Python file, unless it is recent."""
    when = _git(project.root, *_LOG, "-1", "--no-patch", "--format=%cd", "--", "*.py")
    return _unless_recent(CutoffDate(date.fromisoformat(when), "the last commit to the code") if when else None)


def _unless_recent(when: CutoffDate | None) -> CutoffDate | None:
    return when if when and date.today() - when.date > _RECENT else None


def _last_written(spec: Spec) -> tuple[CutoffDate | None, bool]:
    """Return when the spec's dependencies were last written, and whether a shallow clone may make it seem later."""
    git, files = partial(_git, spec.files[0].parent), [path.resolve() for path in spec.files]
    if spec.files[0].parent == STARTER or git("diff", "--name-only", "--no-ext-diff", "HEAD", "--", *files):
        return None, False
    names = {"python", *(canonicalize_name(line.name) for line in spec.lines if line.name)}
    # Moving a file is no change to it.
    log = (*_LOG, "--follow", "-M100%", "--diff-filter=AM", "--patch", "--unified=0", "--text", "--format=%x01%cd %P")
    histories = [git(*log, "--", file).replace("\0", "").split("\x01")[1:] for file in files]
    if not any(histories):
        return None, False
    when, _, parents = max(_writing(each, names).partition("\n")[0] for each in histories if each).partition(" ")
    is_shallow = not parents and git("rev-parse", "--is-shallow-repository") == "true"
    is_the_last = not any(history[0][:10] > when for history in histories if history)
    evidence = f"the last commit to {spec.label}" + ("" if is_the_last else " that did more than move a pin")
    return CutoffDate(date.fromisoformat(when), evidence), is_shallow


def _writing(commits: Sequence[str], names: set[str]) -> str:
    """Return the newest of a file's commits that adds a package, or moves torch, Python or many of the pins.

    A finished project still gets single bumps, mostly for security, and nobody runs its code after those.
    """
    moved: set[str] = set()
    for commit in commits:
        added, removed = (
            {
                re.sub(r"""#.*|[\s"',]+$""", "", line).strip()
                for line in re.findall(rf"(?m)^{sign}(?!{sign * 2} )(.*)", commit)
            }
            for sign in (r"\+", "-")
        )
        now, before = (names & _words(lines) for lines in (added - removed, removed))
        moved |= now
        if now - before or now & {"python", "torch", "pytorch"} or len(moved) > max(_FEW, len(names) // 3):
            return commit
    return commits[-1]


def _words(lines: set[str]) -> set[str]:
    return {canonicalize_name(word) for line in lines for word in re.findall(r"[A-Za-z0-9][\w.-]*", line)}


def _git(folder: Path, *arguments: str | Path) -> str:
    done = process.capture(["git", "-C", folder, *arguments]) if shutil.which("git") else None
    return done.stdout.strip() if done and not done.code else ""


def _dates_of_pins(project: Project, spec: Spec) -> Iterator[CutoffDate]:
    for pin in (pin for pin in (*spec.torch, *spec.preferred) if pin.name == "torch" and len(pin.ranges) == 1):
        allowed = [release for series in SERIES for release in series.releases if pin.allows(release)]
        if allowed and pin.ranges[0].startswith("=="):
            yield CutoffDate(release_date(allowed[-1]), f"the release of {pin}")
    pins = [(item.name, item.specifier, item.origin) for item in spec.pip]
    pins += [(pypi_name(item.name), item.version, item.origin) for item in spec.conda]
    exact_pins = [
        (name, found[1], origin)
        for name, text, origin in pins
        if (found := re.fullmatch(r"==([\w.]+)", text) or re.fullmatch(r"(\d+\.\d+\.\d+)\.\*", text))
    ]
    sample = exact_pins[:: 1 + len(exact_pins) // _MOST_LOOKUPS]
    with project.reporter.stage("Dating the pins"):
        dates = in_parallel([partial(_uploaded, project, name, version) for name, version, _ in sample], 8)
    for (name, version, origin), uploaded in zip(sample, dates, strict=True):
        if uploaded:
            yield CutoffDate(uploaded, f"the release of {name}=={version} ({origin})")


def _uploaded(project: Project, name: str, version: str) -> date | None:
    from torchkiln.net.index import project_links  # slow to import

    with suppress(Unavailable, InvalidVersion):
        # 0.23 is also spelt 0.23.0.
        shortest = re.sub(r"(\.0)+$", "", str(Version(version)))
        spelt = re.compile(rf".*?-{re.escape(shortest)}(\.0)*(-|\.tar|\.zip)")
        links = project_links(project.http, project.mirrors.pip_index, name, fail_fast=True)
        dates = sorted(link.uploaded for link in links if link.uploaded and spelt.match(link.filename))
        return max((when for when in dates if when - dates[0] <= _UPLOADING), default=None)
    return None
