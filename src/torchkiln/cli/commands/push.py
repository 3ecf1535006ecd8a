"""The command `push`."""

from dataclasses import asdict

from rich import filesize

from torchkiln.cli.command import command
from torchkiln.cli.terminal import show_result
from torchkiln.project.model import Project


@command("image", "reference", reference="Where it goes, as in ghcr.io/lab/project:1.")
def push(project: Project, image: str, reference: str, json: bool = False, dry_run: bool = False) -> None:
    """Upload an OCI image or a SIF to a registry, with your existing login.

    torchkiln push cu121:oci ghcr.io/lab/project:1
    """
    from torchkiln.workflows.images import image_to_run
    from torchkiln.workflows.push import push_image

    pushed = push_image(project, image_to_run(project, image), reference, dry_run=dry_run)
    amount = f"{filesize.decimal(pushed.sent_bytes)} of {filesize.decimal(pushed.bytes)}"
    said = f"would send {amount} to" if dry_run else f"sent {amount} to"
    show_result(json, asdict(pushed), f"{said} {pushed.reference} ({pushed.digest})")
