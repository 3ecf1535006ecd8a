"""The command `clean`."""

from rich import filesize

from torchkiln.cli.command import command
from torchkiln.cli.terminal import show_result, show_table
from torchkiln.project.model import Project


@command(builds="Only the old builds.", caches="Only the caches.")
def clean(
    project: Project, builds: bool = False, caches: bool = False, json: bool = False, dry_run: bool = False
) -> None:
    """Free what caches, old builds and replays take. Current builds, those that jobs name, results and records stay.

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
    for each in (each for each in found if each.is_recorded and not each.spared):
        project.reporter.note(f"recorded runs used {each.what}; `torchkiln replay` builds it again from their lock")
    items = [
        {"what": each.what, "bytes": each.size, "spared": each.spared or None, "recorded": each.is_recorded}
        for each in found
    ]
    total = f"{'would free' if dry_run else 'freed'} {filesize.decimal(freed)}"
    show_result(json, {"items": items, "freed": freed, "dry_run": dry_run}, total)
