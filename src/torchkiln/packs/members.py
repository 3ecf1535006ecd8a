"""The files, folders and links of a data set, and the rules that they must keep to."""

import os
import stat
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torchkiln.system.errors import InputError

FOLDER, FILE, PROGRAM, LINK = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o644, stat.S_IFREG | 0o755, stat.S_IFLNK | 0o777
_LONGEST_NAME, _LONGEST_PATH, _MOST_LINKS = 255, 4095, 40


class Member(NamedTuple):
    path: bytes
    mode: int
    """This is one of the four modes above, so that no owner's umask changes a pack."""
    size: int = 0
    target: bytes = b""
    place: int = 0
    """In an archive, this says where the content is. In a folder, it is the time of the file's last change."""


def file_mode(mode: int) -> int:
    return PROGRAM if mode & stat.S_IXUSR else FILE


def refusal(path: bytes, reason: str, hint: str) -> InputError:
    return InputError(f"cannot pack {os.fsdecode(path)}: {reason}", hint)


def not_a_file(path: bytes) -> InputError:
    return refusal(path, "it is a device, a pipe or a socket", "take it out of the data set")


def has_changed(path: bytes) -> InputError:
    return refusal(path, "it changed while it was being packed", "pack again once nothing writes to it")


def unreadable(path: bytes, error: OSError) -> InputError:
    if isinstance(error, FileNotFoundError):
        return has_changed(path)
    return refusal(path, error.strerror or str(error), "make it readable, or take it out of the data set")


def tidy_path(written: bytes) -> bytes:
    """Return an archive's path with no empty or `.` part. One that could lead out of the archive is refused."""
    names = [name for name in written.split(b"/") if name not in (b"", b".")]
    if written.startswith(b"/") or b".." in names:
        raise refusal(written, "its path climbs out of the archive", "make the archive again, with relative paths")
    if b"\0" in written or len(written) > _LONGEST_PATH or any(len(name) > _LONGEST_NAME for name in names):
        raise refusal(written, "no file system can hold such a name", "make the archive again without it")
    return b"/".join(names)


def as_a_tree(members: Iterable[Member]) -> list[Member]:
    """Return an archive's members in the order of a walk, with the folders that it leaves unsaid.

    Of two at one path the later counts, as it does when an archive is unpacked.
    """
    by_path = {member.path: member for member in members if member.path}
    for path in list(by_path):
        while (path := path.rpartition(b"/")[0]) and path not in by_path:
            by_path[path] = Member(path, FOLDER)
        if path and by_path[path].mode != FOLDER:
            raise refusal(path, "the archive has files below it, but it is no folder", "make the archive again")
    tree = list(by_path.values())
    by_path.clear()
    tree.sort(key=lambda member: member.path.replace(b"/", b"\0"))
    return tree


def refuse_links_that_leave(members: Iterable[Member]) -> None:
    links = {member.path: member.target for member in members if member.mode == LINK}
    for path, target in links.items():
        if not _stays_inside(path, links):
            reason = f"it links to {os.fsdecode(target)}, which is not inside the source"
            raise refusal(path, reason, "put a copy in the link's place, or pack a folder that holds both")


def _stays_inside(path: bytes, links: Mapping[bytes, bytes]) -> bool:
    """Follow a path as the kernel would, through the other links too."""
    trail: list[bytes] = []
    waiting, followed = path.split(b"/")[::-1], 0
    while waiting:
        name = waiting.pop()
        if name == b"..":
            if not trail:
                return False
            trail.pop()
        elif (target := links.get(b"/".join([*trail, name]))) is not None:
            followed += 1
            if target[:1] in (b"", b"/") or len(target) > _LONGEST_PATH or followed > _MOST_LINKS:
                return False
            waiting += target.split(b"/")[::-1]
        elif name not in (b"", b"."):
            trail.append(name)
    return True
