"""Unpacking an image's files into a folder, and making the environment work at that folder's path.

Layers are made for /opt/env, so that one layer serves every output. Conda's records say which files name that path.
"""

import json
import os
import re
import shlex
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from torchkiln.image.formats.file import File
from torchkiln.image.manifest import ENVIRONMENT, PREFIX
from torchkiln.system.errors import InputError
from torchkiln.system.tasks import in_parallel, stop_if_asked

_OLD = os.fsencode(PREFIX)
_SHEBANG = re.compile(rb"#!%s/bin/(\S+)(.*)\n" % _OLD)
_LONGEST_SHEBANG = 127


def relocate(files: Sequence[File], prefix: Path) -> Iterator[File]:
    """Yield the files with `prefix` in place of /opt/env."""
    records = (file for file in files if re.fullmatch(rf"{ENVIRONMENT}/conda-meta/[^/]+\.json", file.path))
    listed = (each for record in records for each in json.loads(record.read())["paths_data"]["paths"])
    marked = {f"{ENVIRONMENT}/{each['_path']}": each for each in listed if each.get("prefix_placeholder")}
    new = os.fsencode(prefix)
    for file in files:
        mark = marked.get(file.path)
        if mark and len(new) > len(mark["prefix_placeholder"]) and mark["file_mode"] == "binary":
            raise InputError(f"the path {prefix} is too long to be written into {file.path}", "use a shorter one")
        if file.size and mark and mark["file_mode"] == "binary":
            yield file.with_content(_relocate_binary(file.read(), new))
        elif file.size and (mark or (file.path.startswith(f"{ENVIRONMENT}/bin/") and _is_script(file))):
            yield file.with_content(_relocate_text(file.read(), new))
        else:
            yield file


def unpack(
    files: Iterable[File], root: Path, jobs: int, *, mtime: int = 0, link: Callable[[File], bool] = lambda file: False
) -> None:
    """Write the files under `root`. They all get the time `mtime`, and the bytecode is stamped to match.

    `link` may put a file there by other means, and says whether it did.
    """
    layers: dict[str, list[File]] = {}
    root.mkdir(parents=True, exist_ok=True)
    for file in files:
        if stat.S_ISDIR(file.mode):
            (root / file.path).mkdir(exist_ok=True)
        elif file.target:
            (root / file.path).symlink_to(file.target)
        elif not link(file):
            layers.setdefault(file.layer, []).append(file)
    in_parallel([partial(_write, each, root, mtime) for each in layers.values()], jobs)


def _write(files: Sequence[File], root: Path, mtime: int) -> None:
    for file in files:
        stop_if_asked()
        with open(os.open(root / file.path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, file.mode & 0o777), "wb") as out:  # noqa: PTH123
            out.writelines(file.chunks())
            if file.path.endswith(".pyc") and next(iter(file.chunks()), b"")[4:12] == bytes(8):
                out.seek(8)
                out.write(mtime.to_bytes(4, "little"))
        os.utime(root / file.path, (mtime, mtime))


def _is_script(file: File) -> bool:
    return bool(_SHEBANG.match(next(iter(file.chunks()))))


def _relocate_binary(content: bytes, new: bytes) -> bytes:
    """Conda left zeros after each C string that names the prefix, and a longer prefix grows into them."""

    def replace(found: re.Match[bytes]) -> bytes:
        string = found[1].replace(_OLD, new)
        return string.ljust(len(found[0]), b"\0") if len(string) < len(found[0]) else found[0]

    return re.sub(rb"(%s[^\0]*)\0+" % _OLD, replace, content)


def _relocate_text(content: bytes, new: bytes) -> bytes:
    first = _SHEBANG.match(content)
    if not first or (len(first[0]) + len(new) - len(_OLD) <= _LONGEST_SHEBANG and not re.search(rb"\s", new)):
        return content.replace(_OLD, new)
    # The kernel cannot start an interpreter whose path is long or holds a space, so sh does.
    program, arguments = first.groups()
    path = os.fsencode(shlex.quote(os.fsdecode(b"%s/bin/%s" % (new, program))))
    through_sh = b"#!/bin/sh\n'''exec' %s%s \"$0\" \"$@\"\n' '''\n" % (path, arguments)
    start = through_sh if program.startswith(b"python") else b"#!/usr/bin/env %s\n" % program
    return start + content[first.end() :].replace(_OLD, new)
