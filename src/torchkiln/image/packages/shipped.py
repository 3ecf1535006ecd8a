"""The files that torchkiln itself puts into an image."""

from functools import cache
from pathlib import Path

from torchkiln.assets import BENCH, CONTAINERS
from torchkiln.files import fingerprint, overwrite, sha256_file


def copy_shipped(folder: Path, target: Path, pattern: str = "*") -> None:
    for path in _files(folder, pattern):
        content = path.read_bytes()
        # An installed wheel may have lost the modes.
        overwrite(target / path.relative_to(folder), content, 0o755 if content.startswith(b"#!") else 0o644)


@cache
def assembler_digest() -> str:
    """Of the code that turns packages into an image, and of the base and the toolchain that it uses."""
    package = Path(__file__).parents[1]
    code = [*_files(package / "image", "*.py"), *_files(package / "conda", "*.py")]
    data = [path for name in ("base", "root", "toolchain", "docker") for path in _files(CONTAINERS / name, "*")]
    return fingerprint(list(map(sha256_file, code + data)))


@cache
def runtime_files_digest() -> str:
    """Of what is added to every environment."""
    return fingerprint(list(map(sha256_file, [*_files(BENCH, "*.py"), *_files(CONTAINERS / "prefix", "*")])))


def _files(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.rglob(pattern) if path.is_file())
