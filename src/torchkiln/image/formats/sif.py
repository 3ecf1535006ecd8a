"""The SIF container format: a header, a table of descriptors, then the objects that they describe.

It is written here because Apptainer would copy the whole file system once more, and would stamp
a random id and the time into the header.
"""

import os
import struct
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

from torchkiln.catalog.platforms import Platform
from torchkiln.system.files import read_chunks, sha256

DEFINITION, JSON = 0x4001, 0x4006
FILE_SYSTEM, INSPECT_METADATA = "file system", "inspect-metadata.json"
FILE_SYSTEM_START = 1 << 16
"""This is past the table, and at the start of a page on every platform."""

_PARTITION, _SIGNATURE = 0x4004, 0x4005
_NAMES = {DEFINITION: "definition", _PARTITION: FILE_SYSTEM}
_MAGIC = b"SIF_MAGIC\0"
_LAUNCHER = b"#!/usr/bin/env run-singularity\n"
_VERSION = b"01"
_SQUASHFS, _PRIMARY_SYSTEM = 1, 2
_GROUP_ONE = 0xF0000001
# launcher, magic, version, architecture, id; created, changed; free and all descriptors; table and data extents
_HEADER = struct.Struct("<32s10s3s3s16s8q")
# type, used, id, group, link; offset, size, padded size, created, changed, uid, gid; name, extra
_DESCRIPTOR = struct.Struct("<i?3I7q128s384s")
_TABLE_START, _SLOTS = 4096, 48
_DATA_START = _TABLE_START + _SLOTS * _DESCRIPTOR.size


@dataclass(frozen=True)
class Item:
    kind: int
    name: str
    content: bytes


def finish(file: IO[bytes], items: Sequence[Item], identity: str, platform: Platform) -> None:
    """Make a SIF of a file that holds a squashfs from FILE_SYSTEM_START on. The items go after that."""
    size, architecture = file.seek(0, os.SEEK_END) - FILE_SYSTEM_START, platform.sif_architecture.encode()
    details = struct.pack("<2i3s", _SQUASHFS, _PRIMARY_SYSTEM, architecture)
    rows, partition = [], (_PARTITION, FILE_SYSTEM_START, size, file.tell() - _DATA_START, b"", details)
    for item in items:
        rows.append((item.kind, file.tell(), len(item.content), len(item.content), item.name.encode(), b""))
        file.write(item.content)
    rows.append(partition)  # its id is the last, as in the files that Apptainer writes
    table = b"".join(
        _DESCRIPTOR.pack(kind, True, number, _GROUP_ONE, 0, at, size, padded, 0, 0, 0, 0, name, extra)
        for number, (kind, at, size, padded, name, extra) in enumerate(rows, 1)
    )
    extents = (_TABLE_START, _DATA_START - _TABLE_START, _DATA_START, file.tell() - _DATA_START)
    image_id = uuid.uuid5(uuid.NAMESPACE_OID, identity).bytes
    header = _HEADER.pack(
        _LAUNCHER, _MAGIC, _VERSION, architecture, image_id, 0, 0, _SLOTS - len(rows), _SLOTS, *extents
    )
    file.seek(0)
    file.write(header.ljust(_TABLE_START, b"\0") + table)


def is_sif(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(_HEADER.size)[32:42] == _MAGIC


def file_system_start(path: Path) -> int | None:
    """Return where the root file system of any SIF is, if it is a squashfs."""
    wanted = struct.pack("<2i", _SQUASHFS, _PRIMARY_SYSTEM)
    return next((row[5] for row in _descriptors(path) if row[0] == _PARTITION and row[-1].startswith(wanted)), None)


def object_digests(path: Path) -> dict[str, str]:
    """Return the sha256 of every object but signatures, by what the object is."""
    digests: dict[str, str] = {}
    for kind, _, number, _, _, offset, size, *_, name, extra in _descriptors(path):
        label = name.rstrip(b"\0").decode(errors="replace") or _NAMES.get(kind, "")
        if kind != _SIGNATURE:
            digest = sha256(chain([extra], read_chunks(path, offset, size)))
            digests[label if label and label not in digests else f"object {number}"] = digest
    return digests


def has_item(path: Path, name: str) -> bool:
    return name in _extents(path)


def read_item(path: Path, name: str) -> bytes | None:
    """Return the named object, or None if there is none or the file is not a whole SIF."""
    extents, size = _extents(path), path.stat().st_size
    if name not in extents or not all(0 <= at <= at + length <= size for at, length in extents.values()):
        return None
    return b"".join(read_chunks(path, *extents[name]))


def _extents(path: Path) -> dict[str, tuple[int, int]]:
    """Return the offset and size of each object, by its name or else its number."""
    return {
        name.rstrip(b"\0").decode(errors="replace") or str(number): (offset, size)
        for _, _, number, _, _, offset, size, *_, name, _ in _descriptors(path)
    }


def _descriptors(path: Path) -> list[tuple[Any, ...]]:
    with path.open("rb") as file:
        head = file.read(_DATA_START)
    whole = len(head) == _DATA_START and is_sif(path)
    return [row for row in _DESCRIPTOR.iter_unpack(head[_TABLE_START:] if whole else b"") if row[1]]
