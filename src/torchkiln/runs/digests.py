"""The digests of inputs. A file is hashed once, and known afterwards by its size, its times and its inode."""

import hashlib
import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.system.cache import Bucket
from torchkiln.system.files import checksum_line, fingerprint, parse_checksum_line, read_chunks, sha256, write_atomic
from torchkiln.system.reporter import Bar
from torchkiln.system.tasks import in_parallel, stop_if_asked

_BYTES_WORTH_A_BAR, _FILES_WORTH_A_BAR = 64 << 20, 2000
_TICK_NS, _SECOND_NS = 20_000_000, 1_000_000_000


def file_digests(project: Project, path: Path) -> dict[str, str]:
    """Return the sha256 of each file in a folder by its name there, or of a single file by the name ""."""
    cache = project.cache.path(Bucket.DIGESTS) / f"{fingerprint(os.path.realpath(path))}.json"
    known: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        known = json.loads(cache.read_bytes())
    now, found = time.time_ns(), dict(files_in(path))
    states = {name: f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {s.st_ino}" for name, s in found.items()}
    digests = {name: known[name][1] for name in found if known.get(name, [""])[0] == states[name]}
    if not (new := [name for name in found if name not in digests]):
        return digests
    size = sum(found[name].st_size for name in new)
    is_long = size > _BYTES_WORTH_A_BAR or len(new) > _FILES_WORTH_A_BAR
    stage = project.reporter.stage(f"Hashing {project.label(path)}", size, in_bytes=True)
    with stage if is_long else nullcontext(Bar()) as bar:
        shares = [partial(_hash_files, path, new[n :: project.jobs], bar) for n in range(project.jobs)]
        for share in in_parallel(shares, project.jobs):
            digests |= share
    settled = {name: [states[name], digest] for name, digest in digests.items() if _is_settled(found[name], now)}
    with suppress(OSError):  # the cache may be read-only here
        write_atomic(cache, json.dumps(settled))
    return digests


def files_in(path: Path, name: str = "", above: frozenset[int] = frozenset()) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the regular files at a path, as `find -L` does. Links are followed, unless they are broken or circular."""
    if not os.path.exists(path):  # noqa: PTH110
        return
    status = path.stat()
    if stat.S_ISREG(status.st_mode):
        yield name, status
    elif stat.S_ISDIR(status.st_mode) and (folder := hash((status.st_dev, status.st_ino))) not in above:
        for inner in sorted(path.iterdir()):
            yield from files_in(inner, f"{name}/{inner.name}" if name else inner.name, above | {folder})


def listing(digests: dict[str, str]) -> bytes:
    """Return a folder's files as sha256sum prints them. record.sh makes the same text."""
    return b"".join(checksum_line(digests[name], f"./{name}") for name in sorted(digests, key=os.fsencode))


def parse_listing(text: bytes) -> dict[str, str]:
    lines = filter(None, map(parse_checksum_line, os.fsdecode(text).split("\n")))
    return {name.removeprefix("./"): digest for name, digest in lines}


def combined(digests: dict[str, str]) -> str:
    """Return an input's one digest: a file's own sha256, or that of a folder's listing."""
    return digests.get("") or sha256([listing(digests)])


def _hash_files(top: Path, names: list[str], bar: Bar) -> dict[str, str]:
    digests = {}
    for name in names:
        digest = hashlib.sha256()
        for chunk in read_chunks(top / name):
            stop_if_asked()
            digest.update(chunk)
            bar.advance(len(chunk))
        digests[name] = digest.hexdigest()
    return digests


def _is_settled(status: os.stat_result, now: int) -> bool:
    """Return whether a later write must change the file's times. Some file systems count only whole seconds."""
    return now - status.st_ctime_ns > (_TICK_NS if status.st_ctime_ns % _SECOND_NS else _SECOND_NS)
