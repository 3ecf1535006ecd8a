"""The folders that the user asks for by the setting `binds` and by --bind."""

import os
from collections.abc import Iterator
from dataclasses import replace

from torchkiln.project.model import Project
from torchkiln.project.settings import BIND_FLAG, Entry
from torchkiln.runtime.mounts import filled_in
from torchkiln.runtime.run_spec import Mount
from torchkiln.system.errors import InputError


def asked_mounts(project: Project) -> Iterator[Mount]:
    """Yield the binds. A missing one is refused, since the program would find out only later, or write elsewhere."""
    for entry in project.settings.binds:
        mount = _parse(project, entry)
        if not (mount.on_node or os.path.exists(mount.source)):  # noqa: PTH110
            hint = "correct the path; a folder that only some machines have goes in the binds of a site's profile"
            raise InputError(f"{mount.source} does not exist, so it cannot be bound ({entry.origin})", hint)
        yield mount


def without_missing_binds(project: Project) -> Project:
    """Return the project without the settings' binds that this host lacks, and without any pack, for a build."""

    def is_kept(entry: Entry) -> bool:
        return entry.origin.file == BIND_FLAG or os.path.exists(_parse(project, entry).source)  # noqa: PTH110

    binds = tuple(filter(is_kept, project.settings.binds))
    return replace(project, settings=replace(project.settings, binds=binds, data=()))


def _parse(project: Project, entry: Entry) -> Mount:
    """Read SOURCE[:TARGET[:ro]]. A path that exists as it is written is never taken apart or filled in."""
    start = project.cwd if entry.origin.file == BIND_FLAG else project.root

    def exists(text: str) -> bool:
        return bool(text) and os.path.exists(start / text)  # noqa: PTH110 (Path.exists raises on a long name)

    parts = [entry.text] if exists(entry.text) else entry.text.split(":")
    mode = parts.pop() if len(parts) > 1 and parts[-1] in ("ro", "rw") else ""
    written, target = parts[0], ":".join(parts[1:])
    if not written or len(parts) > 2 or not (target or "/").startswith("/") or not entry.text.isprintable():
        hint = "write /data, /far/away:/far or /data:/data:ro; the path inside starts with a slash"
        raise InputError(f"{entry.text!r} is not a bind ({entry.origin})", hint)
    source = written if exists(written) else filled_in(os.path.expanduser(written))  # noqa: PTH111
    if source is not None:
        source = os.path.normpath(start / source)
        return Mount(source=source, target=target or source, read_only=mode == "ro", required=True)
    if not any(name in written for name in ("SLURM", "TMP")):  # no job will set it either
        raise InputError(
            f"{written} has a variable that is not set ({entry.origin})", "export it, or write the path out"
        )
    return Mount(source=written, target=target or written, read_only=mode == "ro", on_node=True)
