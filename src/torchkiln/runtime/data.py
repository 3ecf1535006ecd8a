"""The packs that the user asks for by the setting `data` and by --data, each of which is shown as a folder."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from torchkiln.image.formats.squashfs.tables import SUPERBLOCK
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.project.settings import DATA_FLAG, Entry
from torchkiln.project.sites import Site
from torchkiln.runtime import apptainer
from torchkiln.runtime.mounts import can_mount, filled_in
from torchkiln.runtime.run_spec import WAYS, Mount, RuntimeChoice, Way
from torchkiln.runtime.runtimes import for_apptainer
from torchkiln.system import process
from torchkiln.system.errors import InputError, Unavailable
from torchkiln.system.files import read_chunks
from torchkiln.system.watching import watch

_BYTES_USED = 12
"""This is the number of that field in the superblock."""


def asked_data(project: Project) -> tuple[Mount, ...]:
    """Return the packs, each before those that stand inside it. Of two at one place, the later counts."""
    by_place = {mount.target: mount for mount in (_parse(project, entry) for entry in project.settings.data)}
    return tuple(by_place[place] for place in sorted(by_place))


def refuse_a_runtime_that_cannot_mount(
    project: Project, site: Site, image: Image, way: Way, runtime: RuntimeChoice, pack: Mount
) -> None:
    unpack = shlex.join(["unsquashfs", "-d", "FOLDER", project.label(Path(pack.source))])
    hint = f"unpack it with `{unpack}`, and give that folder to --bind in its place"
    if runtime.name != "apptainer":
        name = "a plain environment" if runtime.name == "env" else runtime.name
        raise InputError(f"{name} cannot mount {pack.source}", f"run a SIF under Apptainer, or {hint}")
    is_known_here = not (WAYS[way].loads_modules and site.modules)
    if "--unsquash" in runtime.options or (is_known_here and _is_seen_to_fail(project, image, pack)):
        remedy = f"that needs Apptainer with /dev/fuse, or a setuid runtime; or {hint}"
        raise InputError(f"the runtime of this host cannot mount {pack.source}", remedy)


def _is_seen_to_fail(project: Project, image: Image, pack: Mount) -> bool:
    """Try a Singularity, which may start an image by unpacking it. An Apptainer that mounts images mounts packs."""
    with suppress(Unavailable):
        image = for_apptainer(project, image)
        mode = apptainer.working_mode(project, image)
        if mode.program.resolve().name != "apptainer":
            with project.cache.scratch() as work:
                (work / "pack").symlink_to(pack.source)  # --bind cannot take every path
                options = [*mode.options, "--bind=pack:/mnt:image-src=/,ro"]
                argv: process.Argv = [mode.program, "exec", *options, image.path.absolute(), "/bin/sh", "-c", ":"]
                return process.capture(argv, env=os.environ | mode.variables, cwd=work).code != 0
    return False


def _parse(project: Project, entry: Entry) -> Mount:
    """Read FILE:FOLDER. Either may be relative, and the file's path may have colons."""
    start = project.cwd if entry.origin.file == DATA_FLAG else project.root
    file, _, folder = entry.text.removesuffix(":ro").rpartition(":")
    if not (file and folder and entry.text.isprintable()):
        hint = "name the file and the folder that it stands for, as in birds.sqfs:/data/birds"
        raise InputError(f"{entry.text!r} is not FILE:FOLDER ({entry.origin})", hint)
    source, target = (_path(start, text, entry) for text in (file, folder))
    _refuse_what_is_no_pack(source, file, entry)
    # The project may reach the place through a link, and nothing can be mounted on one.
    if target.is_relative_to(project.root) or target.is_relative_to(Path.home()):
        watch(target)
        target = Path(os.path.realpath(target))
    needed = (project.cwd, project.settings.logs_dir, Path("/tmp"), Path.home())
    if not can_mount(str(target)) or any(each.is_relative_to(target) for each in needed) or os.path.isfile(target):
        hint = "give the data a folder of its own, such as /data/birds or data/birds"
        raise InputError(f"{file} cannot stand at {target}, since it would hide what is there ({entry.origin})", hint)
    return Mount(source=str(source), target=str(target), read_only=True, required=True)


def _path(start: Path, text: str, entry: Entry) -> Path:
    filled = text if os.path.lexists(start / text) else filled_in(os.path.expanduser(text))
    if filled is None:
        message = f"{text} has a variable that is not set, or that differs in a job ({entry.origin})"
        raise InputError(message, "write the path out; `submit --stage` copies a pack to each node's own disk")
    return Path(os.path.normpath(start / filled))


def _refuse_what_is_no_pack(source: Path, written: str, entry: Entry) -> None:
    watch(source)
    make = f"make one with `torchkiln pack {shlex.quote(written)}`"
    if not os.path.exists(source):
        raise InputError(f"{written} does not exist ({entry.origin})", "correct the path, or make it with `pack`")
    start = b"".join(read_chunks(source, 0, SUPERBLOCK.size)) if source.is_file() else b""
    if not start.startswith(b"hsqs"):
        hint = f"give a folder to --bind, or {make}" if source.is_dir() else make
        raise InputError(f"{written} is not a squashfs file ({entry.origin})", hint)
    if SUPERBLOCK.unpack(start.ljust(SUPERBLOCK.size))[_BYTES_USED] > source.stat().st_size:
        raise InputError(f"{written} is cut short ({entry.origin})", "copy it again, or wait until the copy is whole")
