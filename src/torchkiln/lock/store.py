"""A lock's files on disk. The three are replaced together or not at all."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchkiln.catalog.platforms import PLATFORMS
from torchkiln.conda.lockfile import parse_conda_lock
from torchkiln.lock.model import CONDA_FILE, PIP_FILE, RECORD_FILE, Lock, LockRecord, PipPackage
from torchkiln.lock.validation import REMEDY, check_torch, check_whole, seals_of
from torchkiln.system.errors import InputError, NewerFormat
from torchkiln.system.files import remove_tree, write_atomic
from torchkiln.system.records import parse_record
from torchkiln.system.text import Origin, read_text

FILES = (CONDA_FILE, PIP_FILE, RECORD_FILE)

_DRAFT, _READY = ".draft", ".ready"
_PIP_HEADER = "# Written by torchkiln; edit the spec instead. lock.json says which index serves each file.\n"
_PIP_LINE = re.compile(r"(.*?)(?:\s+--hash=sha256:([0-9a-f]{64}))?")


def has_lock(folder: Path) -> bool:
    return (folder / RECORD_FILE).exists() or (folder / _READY).exists()


def lock_names(envs_dir: Path) -> list[str]:
    return sorted(folder.name for folder in envs_dir.glob("*/") if has_lock(folder))


def read_lock(folder: Path, label: str) -> Lock:
    texts = {}
    for name in FILES:
        # A run that was killed while moving the files in has left the rest of them here.
        path = folder / _READY / name if (folder / _READY / name).exists() else folder / name
        if not path.exists():
            raise InputError(f"{label}/{name} is missing", REMEDY)
        texts[name] = read_text(path, f"{label}/{name}")
    return parse_lock(texts, label)


def parse_lock(texts: dict[str, str], label: str) -> Lock:
    record = parse_record(LockRecord, texts[RECORD_FILE], f"{label}/{RECORD_FILE}", REMEDY)
    if record.platform not in [each.name for each in PLATFORMS]:
        message = f"{label}/{RECORD_FILE} is for {record.platform}, a platform that this torchkiln does not know"
        raise NewerFormat(message, "upgrade torchkiln")
    pip = _with_hashes(record.pip, texts[PIP_FILE], f"{label}/{PIP_FILE}")
    conda = parse_conda_lock(texts[CONDA_FILE], f"{label}/{CONDA_FILE}")
    lock = Lock(record.model_copy(update={"pip": pip}), conda, texts, label)
    check_torch(lock)
    check_whole(lock)
    return lock


def render_lock(record: LockRecord, conda_text: str, label: str) -> Lock:
    lines = [p.requirement + (f" --hash=sha256:{p.sha256}" if p.sha256 else "") for p in record.pip]
    pip_text = _PIP_HEADER + "".join(f"{line}\n" for line in lines)
    return parse_lock({CONDA_FILE: conda_text, PIP_FILE: pip_text, RECORD_FILE: record.to_json()}, label)


def seal(lock: Lock) -> Lock:
    """Return the lock with its other two files tied to lock.json."""
    return with_fields(lock, seals=seals_of(lock))


def with_fields(lock: Lock, **fields: object) -> Lock:
    return render_lock(lock.record.model_copy(update=fields), lock.texts[CONDA_FILE], lock.label)


def refuse_foreign_files(folder: Path, label: str) -> None:
    foreign = [name for name in FILES if (folder / name).exists() and not has_lock(folder)]
    if foreign:
        hint = "move it, give the lock another --name, or set envs_dir in torchkiln.toml"
        raise InputError(f"{label}/{foreign[0]} is in the way, and torchkiln did not write it", hint)


def write_lock(folder: Path, lock: Lock) -> None:
    with writing_lock(folder, lock):
        pass


@contextmanager
def writing_lock(folder: Path, lock: Lock) -> Iterator[None]:
    """Put a lock on the disk before the block, and in the old one's place once the block has succeeded."""
    _move_in(folder)
    remove_tree(folder / _DRAFT)
    try:
        for name, text in lock.texts.items():
            write_atomic(folder / _DRAFT / name, text)
        yield
        (folder / _DRAFT).rename(folder / _READY)
    finally:
        remove_tree(folder / _DRAFT)
    _move_in(folder)


def _move_in(folder: Path) -> None:
    if (folder / _READY).exists():
        for path in list((folder / _READY).iterdir()):
            path.replace(folder / path.name)
        (folder / _READY).rmdir()


def _with_hashes(packages: tuple[PipPackage, ...], text: str, label: str) -> tuple[PipPackage, ...]:
    waiting = {package.requirement: package for package in packages}
    found = []
    for number, line in enumerate(text.split("\n"), 1):
        parts = _PIP_LINE.fullmatch(line.strip())
        if parts and parts[1] and not parts[1].startswith("#"):
            package = waiting.pop(parts[1], None)
            if not package or (package.filename and not parts[2]):
                problem = "has no sha256" if package else f"is not what {RECORD_FILE} records"
                raise InputError(f"{parts[1][:90]} {problem} ({Origin(label, number)})", REMEDY)
            found.append(package.model_copy(update={"sha256": parts[2] or "", "line": number}))
    if waiting:
        raise InputError(f"{label} lacks {next(iter(waiting))}, which {RECORD_FILE} records", REMEDY)
    return tuple(found)
