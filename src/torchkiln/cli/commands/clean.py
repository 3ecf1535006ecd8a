"""The command `clean`."""

from rich import filesize

from torchkiln.cli.command import command
from torchkiln.cli.terminal import show_result, show_table
from torchkiln.project.model import Project


@command(builds="Only the old builds.", caches="Only the caches.")
def clean(
    project: Project, builds: bool = False, caches: bool = False, json: bool = False, dry_run: bool = False
) -> None:
    """Free what caches and old builds take. Current builds, those that jobs name, and results stay.

    torchkiln clean --dry-run
    """
    from torchkiln.workflows.clean import clean

    found = list(clean(project, builds=builds or not caches, caches=caches or not builds, dry_run=dry_run))
    freed = sum(each.size for each in found if not each.spared)
    if found and not json:
        gone = "would go" if dry_run else "removed"
        rows = [
            (each.what, filesize.decimal(each.size), f"stays: {each.spared}" if each.spared else gone) for each in found
        ]
        show_table(("what", "size", ""), rows)
    items = [{"what": each.what, "bytes": each.size, "spared": each.spared or None} for each in found]
    total = f"{'would free' if dry_run else 'freed'} {filesize.decimal(freed)}"
    show_result(json, {"items": items, "freed": freed, "dry_run": dry_run}, total)
