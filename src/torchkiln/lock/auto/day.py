"""The day on which a repository's dependencies were last known to work."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from packaging.version import InvalidVersion, Version

from torchkiln.catalog.flavors import SERIES, release_day
from torchkiln.project.model import Project
from torchkiln.spec.model import Spec
from torchkiln.spec.rules import pypi_name
from torchkiln.system import process
from torchkiln.system.errors import Unavailable
from torchkiln.system.tasks import in_parallel

_RECENT = timedelta(days=183)
_MOST_LOOKUPS = 30
# A release's wheels can come some days after its first file.
_UPLOADING = timedelta(days=14)


@dataclass(frozen=True, order=True)
class Day:
    date: date
    evidence: str


def day_of(project: Project, spec: Spec) -> Day | None:
    """Return the day of the last commit to the spec's files, or else of its newest exact pin, unless that is recent."""
    committed, is_shallow = _last_commit(project, spec)
    day = committed if committed and not is_shallow else max(_pinned_days(project, spec), default=committed)
    if is_shallow and day is committed:
        project.reporter.note(
            f"this clone is shallow, so {spec.label} may be older than it seems: git fetch --unshallow"
        )
    return day if day and date.today() - day.date > _RECENT else None


def _last_commit(project: Project, spec: Spec) -> tuple[Day | None, bool]:
    """A shallow clone has only the repository's last commit, which can be years later."""

    def git(*arguments: str | Path) -> str:
        done = process.capture(["git", "-C", spec.files[0].parent, *arguments])
        return "" if done.code else done.stdout.strip()

    files = [path.resolve() for path in spec.files]
    if not shutil.which("git") or git("diff", "--name-only", "--no-ext-diff", "HEAD", "--", *files):
        return None, False
    # Moving a file is no change to it.
    log = ("log", "-1", "--follow", "-M100%", "--diff-filter=AM", "--no-show-signature", "--no-patch", "--date=short")
    day, _, parents = max(git(*log, "--format=%cd %P", "--", file) for file in files).partition(" ")
    if not day:
        return None, False
    is_shallow = not parents and git("rev-parse", "--is-shallow-repository") == "true"
    return Day(date.fromisoformat(day), f"the last commit to {spec.label}"), is_shallow


def _pinned_days(project: Project, spec: Spec) -> Iterator[Day]:
    for pin in (pin for pin in spec.torch if pin.name == "torch" and len(pin.ranges) == 1):
        allowed = [release for series in SERIES for release in series.releases if pin.allows(release)]
        if allowed and pin.ranges[0].startswith("=="):
            yield Day(release_day(allowed[-1]), f"the release of {pin}")
    pins = [(item.name, item.specifier, item.origin) for item in spec.pip]
    pins += [(pypi_name(item.name), item.version, item.origin) for item in spec.conda]
    exact_pins = [
        (name, found[1], origin)
        for name, text, origin in pins
        if (found := re.fullmatch(r"==([\w.]+)", text) or re.fullmatch(r"(\d+\.\d+\.\d+)\.\*", text))
    ]
    sample = exact_pins[:: 1 + len(exact_pins) // _MOST_LOOKUPS]
    with project.reporter.stage("Dating the pins"):
        days = in_parallel([partial(_uploaded, project, name, version) for name, version, _ in sample], 8)
    for (name, version, origin), uploaded in zip(sample, days, strict=True):
        if uploaded:
            yield Day(uploaded, f"the release of {name}=={version} ({origin})")


def _uploaded(project: Project, name: str, version: str) -> date | None:
    from torchkiln.net.index import project_links  # slow to import

    with suppress(Unavailable, InvalidVersion):
        # 0.23 is also spelt 0.23.0.
        shortest = re.sub(r"(\.0)+$", "", str(Version(version)))
        spelt = re.compile(rf".*?-{re.escape(shortest)}(\.0)*(-|\.tar|\.zip)")
        links = project_links(project.http, project.mirrors.pip_index, name, fail_fast=True)
        days = sorted(link.uploaded for link in links if link.uploaded and spelt.match(link.filename))
        return max((day for day in days if day - days[0] <= _UPLOADING), default=None)
    return None
