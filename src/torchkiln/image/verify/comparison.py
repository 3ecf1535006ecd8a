"""Comparing an image's files with those that its locks give."""

import csv
import posixpath
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import PurePosixPath

from packaging.utils import canonicalize_name

from torchkiln.image.formats.file import File
from torchkiln.image.packages.contents import site_packages
from torchkiln.image.packages.wheels import SHEBANG, record_hash
from torchkiln.lock.model import Lock
from torchkiln.system.files import sha256


def compare_files(
    found: Mapping[str, File], expected: Iterable[File], lock: Lock, *, relocated: bool
) -> dict[str, str]:
    """Say for each path that differs how it does.

    A `relocated` environment is judged more loosely: its modes follow a umask, and its scripts' first lines its path.
    """
    differences = dict.fromkeys(found, "was added")
    for path, is_right in _files_from_source(found, lock):
        bytecode = (
            f"{posixpath.dirname(path)}/__pycache__/{PurePosixPath(path).stem}.cpython-3{lock.python_series[2:]}.pyc"
        )
        for companion in (path, bytecode, *PurePosixPath(bytecode).parents):
            differences.pop(str(companion), None)
        if not is_right:
            differences[path] = "differs"
    for file in expected:
        differences.pop(file.path, None)
        if file.path not in found:
            differences[file.path] = "is missing"
        elif _identity(file, relocated) != _identity(found[file.path], relocated):
            differences[file.path] = "differs"
    return differences


def _files_from_source(found: Mapping[str, File], lock: Lock) -> Iterator[tuple[str, bool]]:
    """Yield each file of the packages that were built from source, and whether it is what their RECORD lists."""
    site, names = site_packages(lock), {package.name for package in lock.record.pip if package.from_source}
    for path, record in found.items():
        owner = re.fullmatch(rf"{site}/([^/-]+)-[^/]+\.dist-info/RECORD", path)
        lines = (
            record.read().decode(errors="replace").splitlines()
            if owner and canonicalize_name(owner[1]) in names
            else []
        )
        for name, digest, *_ in (row for row in csv.reader(lines) if len(row) > 1):
            file = found.get(listed := posixpath.normpath(f"{site}/{name}"))
            # A script's first line changes with the environment's path.
            yield (
                listed,
                file is not None and (not digest or name.startswith("../") or digest == record_hash(file.read())),
            )


def _identity(file: File, relocated: bool) -> tuple[int, str, str]:
    chunks = iter(file.chunks())
    first = next(chunks, b"")
    if file.path.endswith(".pyc"):  # releases differ in how the header ties bytecode to its source
        first = first[:4] + first[16:]
    elif relocated and (shebang := SHEBANG.match(first)):
        first = first[shebang.end() :]
    mode = stat.S_IFDIR if stat.S_ISDIR(file.mode) else file.public_mode if relocated else file.mode
    return mode, file.target, sha256(chain([first], chunks))
