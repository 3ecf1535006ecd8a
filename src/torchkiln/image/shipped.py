"""The files that torchkiln itself puts into an image."""

from pathlib import Path

from torchkiln.assets import BENCH, CONTAINERS
from torchkiln.files import overwrite


def copy_shipped(folder: Path, target: Path, pattern: str = "*") -> None:
    for path in _files(folder, pattern):
        content = path.read_bytes()
        # An installed wheel may have lost the modes.
        overwrite(target / path.relative_to(folder), content, 0o755 if content.startswith(b"#!") else 0o644)


def shipped_inputs() -> list[Path]:
    """Every file of ours that an image's content depends on, the code that assembles it included."""
    return [*_files(BENCH, "*.py"), *_files(CONTAINERS, "*"), *_files(Path(__file__).parent, "*.py")]


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.rglob(pattern) if path.is_file())
