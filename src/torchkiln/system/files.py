"""Writing, hashing and removing files so that an interruption loses nothing."""

import hashlib
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from torchkiln.system.waiting import waiting_for

CHUNK = 1 << 20
# These match what torchkiln writes into a folder that the user had already.
BUILD_FILES = (
    "/builds/",
    "/export/",
    "/replays/",
    "/*.sif",
    "/*.sqsh",
    "/*.oci.tar",
    "/*.env",
    "/*.docker",
    "/.*.json",
    "/.*.sha256",
    "/.in-use/",
)
LOG_FILES = ("/.jobs/", "/*-[0-9]*.log*", "/*-[0-9]*.sh", "/*-[0-9]*/", "/build-*.log")
RESULT_FILES = ("/.torchkiln", "/*-????????T?????????-*.json", "/report.html")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a free path beside `target`; what is put there takes its place only on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.part")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def write_atomic(target: Path, content: str | bytes) -> None:
    """Write to what the path names. A link is followed, and a pipe or a device gets the bytes directly."""
    data = content.encode() if isinstance(content, str) else content
    if str(target).startswith(("/dev/std", "/dev/fd/", "/proc/")) or (target.exists() and not target.is_file()):
        with waiting_for(f"a program to read {target}"), target.open("ab") as file:
            file.write(data)
        return
    with writing(target, data):
        pass


@contextmanager
def writing(target: Path, data: bytes) -> Iterator[None]:
    """Put the bytes on the disk before the block, and in the file's place once the block has succeeded."""
    target = Path(os.path.realpath(target))
    with replacing(target) as draft:
        with draft.open("wb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield


def write_private(target: Path, content: bytes) -> None:
    """Write a file that no other user can read at any moment."""
    with replacing(target) as draft:
        draft.touch(0o600, exist_ok=False)
        draft.write_bytes(content)


def ignore_in_git(folder: Path, ours: Sequence[str]) -> None:
    """Keep a new folder out of git, or only `ours` in one that exists. A .gitignore that is there has the last word."""
    if not (folder / ".gitignore").exists():
        patterns = ["/.gitignore", *ours] if folder.exists() else ["*"]
        heading = "# torchkiln wrote this file. Empty it to let git see these."
        write_atomic(folder / ".gitignore", "".join(f"{line}\n" for line in (heading, *patterns)))


def stays_inside(path: Path, folder: Path) -> bool:
    """Return whether a path leads to somewhere in the folder, whichever links are on its way."""
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def overwrite(target: Path, content: str | bytes, mode: int = 0o644) -> None:
    """Write a file in an unfinished build, leaving alone any other hard link to the old one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    target.write_bytes(content.encode() if isinstance(content, str) else content)
    target.chmod(mode)


def read_chunks(path: Path, start: int = 0, size: int = sys.maxsize) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(min(size, CHUNK)):
            size -= len(chunk)
            yield chunk


def sha256(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def sha256_file(path: Path) -> str:
    return sha256(read_chunks(path))


def checksum_line(digest: str, path: str | Path) -> bytes:
    """Return a line that `sha256sum --check` reads."""
    name = os.fsencode(path)
    escaped = name.replace(b"\\", b"\\\\").replace(b"\n", b"\\n")
    return b"\\" * (escaped != name) + digest.encode() + b"  " + escaped + b"\n"


def parse_checksum_line(line: str) -> tuple[str, str] | None:
    """Return the path and the digest in a line that sha256sum has printed."""
    if not (found := re.fullmatch(r"(?s)(\\?)([0-9a-f]{64})  (.+)", line)):
        return None
    escapes = {r"\\": "\\", r"\n": "\n", r"\r": "\r"}
    return re.sub(r"\\[\\nr]", lambda each: escapes[each[0]], found[3]) if found[1] else found[3], found[2]


def fingerprint(value: object) -> str:
    """Return a stable sha256 of JSON-like data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def disk_usage(path: Path) -> int:
    """Return the size of a file, or of all the files in a folder."""
    inside = (Path(parent, name) for parent, _, names in os.walk(path) for name in names)
    total = 0
    for each in inside if path.is_dir() else [path]:
        with suppress(FileNotFoundError):
            total += each.lstat().st_size
    return total


def remove_tree(path: Path) -> None:
    """Remove a file or a folder of ours, read-only subfolders included, as far as that is possible."""
    with suppress(OSError):
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, _, _ in os.walk(path):
            with suppress(OSError):
                Path(parent).chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)


def drop_from_memory(path: Path) -> None:
    """Free the page cache of a file that will not be read again, so that it serves those that will."""
    with suppress(OSError), path.open("rb") as file:
        os.fdatasync(file)  # only what is on the disk can be dropped
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
