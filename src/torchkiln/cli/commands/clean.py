"""The commands `verify` and `clean`."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING

from torchkiln.cli.command import command
from torchkiln.errors import Mismatch

if TYPE_CHECKING:
    from torchkiln.project import Project

_MOST_SHOWN = 50


@command("image", offline="Use only the cache's downloads.")
def verify(project: Project, image: str, offline: bool = False, json: bool = False) -> None:
    """Build a SIF again from the locks inside it, and compare the bytes. Signatures are ignored."""
    from torchkiln.cli.terminal import show, show_json
    from torchkiln.image import verify
    from torchkiln.image.store import find_image, resolve_store_path

    found = find_image(project, image)
    verdict = verify.verify(project, found, offline=offline)
    if json:
        show_json(verdict.model_dump(mode="json"))
    elif verdict.same:
        show(f"{verdict.path} is what its locks give (unsigned, its sha256 is {verdict.sha256})")
    else:
        more = len(verdict.differences) - _MOST_SHOWN
        show("\n".join([*verdict.differences[:_MOST_SHOWN], *[f"and {more} more; --json lists all"] * (more > 0)]))
    if not verdict.same:
        remedy = f"delete {project.label(resolve_store_path(project, found))}, and build again"
        hint = "; ".join(verdict.cautions) or f"it was changed or damaged after it was built; {remedy}"
        raise Mismatch(f"{verdict.path} differs from what its locks give", hint)


@command(builds="Only the old builds.", caches="Only the caches.")
def clean(
    project: Project, builds: bool = False, caches: bool = False, json: bool = False, dry_run: bool = False
) -> None:
    """Free what caches and old builds take. Current builds, those that jobs name, and results stay."""
    from rich import filesize

    from torchkiln.cli.terminal import show, show_json, show_table
    from torchkiln.cluster.jobs import unfinished_jobs
    from torchkiln.errors import KilnError
    from torchkiln.image import cleanup

    jobs = unfinished_jobs(project)
    rows = []
    with ExitStack() as stack:
        idle = dry_run or stack.enter_context(project.cache.exclusive_lock())
        found = [*cleanup.build_usage(project, jobs)] if builds or not caches else []
        found += cleanup.cache_usage(project, jobs) if caches or not builds else []
        for usage in (each if idle else replace(each, spared=each.spared or "a build is running") for each in found):
            if not usage.paths:
                continue
            size, spared = usage.size, usage.spared
            try:
                if not (spared or dry_run):
                    cleanup.remove(usage)
            except KilnError as error:
                spared = error.message
            rows.append((usage.what, size, spared))
    freed = sum(size for _, size, spared in rows if not spared)
    if json:
        items = [{"what": what, "bytes": size, "spared": spared or None} for what, size, spared in rows]
        show_json({"items": items, "freed": freed, "dry_run": dry_run})
        return
    gone = "would go" if dry_run else "removed"
    cells = [(what, filesize.decimal(size), f"stays: {spared}" if spared else gone) for what, size, spared in rows]
    if cells:
        show_table(("what", "size", ""), cells)
    show(f"{'would free' if dry_run else 'freed'} {filesize.decimal(freed)}")
