"""Listing a folder that is to be packed."""

import os
import stat
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from torchkiln.packs.members import FOLDER, LINK, Member, file_mode, has_changed, not_a_file, unreadable


def walk(root: bytes) -> Iterator[Member]:
    """Yield all that a folder holds, in the order of the names, with each folder before what is inside it."""
    trail = [(b"", _names(root, b""))]
    while trail:
        within, names = trail[-1]
        if not names:
            trail.pop()
            continue
        path = within + names.pop()
        try:
            status = os.lstat(root + b"/" + path)
            if stat.S_ISREG(status.st_mode):
                yield Member(path, file_mode(status.st_mode), status.st_size, b"", status.st_ctime_ns)
            elif stat.S_ISDIR(status.st_mode):
                yield Member(path, FOLDER)
                trail.append((path + b"/", _names(root, path)))
            elif stat.S_ISLNK(status.st_mode):
                yield Member(path, LINK, target=_target(root, path))
            else:
                raise not_a_file(path)
        except OSError as error:
            raise unreadable(path, error) from error


def refuse_changes(root: bytes, members: Sequence[Member]) -> None:
    """Walk the folder again, and name the first file that has changed, come or gone."""
    for before, now in zip_longest(members, walk(root)):
        if before != now:
            is_gone = before and not os.path.lexists(root + b"/" + before.path)
            raise has_changed((before if is_gone or not now else now).path)


def _names(root: bytes, folder: bytes) -> list[bytes]:
    return sorted(os.listdir(root + b"/" + folder), reverse=True)


def _target(root: bytes, path: bytes) -> bytes:
    """Return where a link leads. One that reaches the folder's own files by way of the outside is made relative."""
    target, parent = os.readlink(root + b"/" + path), os.path.dirname(path)
    if os.path.normpath(os.path.join(parent, target)).split(b"/")[0] in (b"", b".."):
        real = os.path.realpath(root + b"/" + path)
        if os.path.commonpath([root, real]) == root:
            return os.path.relpath(real, root + b"/" + parent)
    return target
