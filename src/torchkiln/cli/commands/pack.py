"""The command `pack`."""

import re
import shlex
from dataclasses import asdict

from rich import filesize

from torchkiln.cli.command import command
from torchkiln.cli.terminal import show_result
from torchkiln.project.model import Project
from torchkiln.watch.wording import counted


@command(
    "source",
    source="A folder, a zip, or a tar that is plain or compressed. It is left as it is.",
    output="The file to write. The default is the source's name with .sqfs, in the current folder.",
)
def pack(project: Project, source: str, output: str = "", json: bool = False, dry_run: bool = False) -> None:
    """Pack a data set into one file, which --data shows as a folder.

    torchkiln pack data/birds --output birds.sqfs
    torchkiln pack birds.tar.gz
    """
    from torchkiln.packs import pack as packing

    path = project.cwd / source
    name = re.sub(r"\.(zip|tar(\.\w+)?|t[gx]z|tbz2?|tzst)$", "", path.resolve().name) or "data"
    packed = packing.pack(project, path, project.cwd / (output or f"{name}.sqfs"), dry_run=dry_run)
    what = f"{counted(packed.files, 'file')} ({filesize.decimal(packed.source_bytes)}) into {packed.path}"
    if packed.bytes is None:
        show_result(json, asdict(packed), f"would pack {what}")
    else:
        show_result(json, asdict(packed), f"packed {what} ({filesize.decimal(packed.bytes)})")
        place = source.rstrip("/") if path.is_dir() and path.resolve().is_relative_to(project.root) else f"/data/{name}"
        project.reporter.note(f"to use it: torchkiln run --data {shlex.quote(f'{packed.path}:{place}')} -- COMMAND")
