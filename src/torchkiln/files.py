"""Writing, hashing and locking files so that an interruption loses nothing."""

import fcntl
import hashlib
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CHUNK = 1 << 20
BY_PRODUCTS = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "*.egg-info", "build")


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
    with replacing(target) as draft, draft.open("wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.flush()
        os.fsync(file.fileno())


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


def tree_digest(folder: Path) -> str:
    """Return a sha256 of the names and contents in a source folder."""
    digests: dict[str, str] = {}
    for parent, folders, names in os.walk(folder):
        left_out = BY_PRODUCTS(parent, folders + names)
        folders[:] = set(folders) - left_out
        paths = (Path(parent, name) for name in set(names) - left_out)
        digests |= {str(path.relative_to(folder)): sha256_file(path) for path in paths if path.is_file()}
    return fingerprint(digests)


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


def remove_tree(folder: Path) -> None:
    """Remove a folder of ours, read-only subfolders included."""
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        for parent, _, _ in os.walk(folder):
            with suppress(OSError):
                Path(parent).chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def flock(path: Path, operation: int) -> Iterator[bool]:
    """Lock a file, and yield whether that succeeded. Only an operation that does not wait can fail."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        try:
            fcntl.flock(file, operation)
            held = True
        except BlockingIOError:
            held = False
        yield held


@contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    """Yield a private folder that is removed afterwards. Those that killed runs left behind go first."""
    for leftover in abandoned_scratch(parent):
        if leftover.suffix:
            _release(leftover)
    claim = parent / f"{secrets.token_hex(6)}.claim"
    with flock(claim, fcntl.LOCK_EX):
        try:
            claim.with_suffix("").mkdir(mode=0o700)
            yield claim.with_suffix("")
        finally:
            _release(claim)


def abandoned_scratch(parent: Path) -> Iterator[Path]:
    """Yield what killed runs left: each folder, and then its claim."""
    for claim in parent.glob(f"{'[0-9a-f]' * 12}.claim"):
        # A claim that can be locked has no living owner.
        if claim.with_suffix("").is_dir():
            with suppress(OSError), flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB) as held:
                if held:
                    yield from (claim.with_suffix(""), claim)


def _release(claim: Path) -> None:
    remove_tree(claim.with_suffix(""))
    claim.unlink(missing_ok=True)
