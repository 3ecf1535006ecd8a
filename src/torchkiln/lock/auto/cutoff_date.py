"""The date on which a repository's dependencies were last known to work."""

import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from packaging.version import InvalidVersion, Version

from torchkiln.catalog.flavors import SERIES, release_date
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
class CutoffDate:
    date: date
    evidence: str


def find_cutoff_date(project: Project, spec: Spec) -> CutoffDate | None:
    """Return the date of the last commit to the spec's files, or else of its newest exact pin, unless it is recent."""
    committed, is_shallow = _last_commit(project, spec)
    when = committed if committed and not is_shallow else max(_dates_of_pins(project, spec), default=committed)
    if is_shallow and when is committed:
        project.reporter.note(
            f"this clone is shallow, so {spec.label} may be older than it seems: git fetch --unshallow"
        )
    return when if when and date.today() - when.date > _RECENT else None


def _last_commit(project: Project, spec: Spec) -> tuple[CutoffDate | None, bool]:
    """Return the date of the spec's last commit, and whether a shallow clone may make it seem years later."""

    def git(*arguments: str | Path) -> str:
        done = process.capture(["git", "-C", spec.files[0].parent, *arguments])
        return "" if done.code else done.stdout.strip()

    files = [path.resolve() for path in spec.files]
    if not shutil.which("git") or git("diff", "--name-only", "--no-ext-diff", "HEAD", "--", *files):
        return None, False
    # Moving a file is no change to it.
    log = ("log", "-1", "--follow", "-M100%", "--diff-filter=AM", "--no-show-signature", "--no-patch", "--date=short")
    when, _, parents = max(git(*log, "--format=%cd %P", "--", file) for file in files).partition(" ")
    if not when:
        return None, False
    is_shallow = not parents and git("rev-parse", "--is-shallow-repository") == "true"
    return CutoffDate(date.fromisoformat(when), f"the last commit to {spec.label}"), is_shallow


def _dates_of_pins(project: Project, spec: Spec) -> Iterator[CutoffDate]:
    for pin in (pin for pin in spec.torch if pin.name == "torch" and len(pin.ranges) == 1):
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
