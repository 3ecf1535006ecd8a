"""The files of a package that comes as a folder. What is hashed for the lock is exactly what is copied for a build."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from torchkiln.system.files import fingerprint, sha256_file

_MADE_BY_TOOLS = re.compile(r"\.git|\.venv|\.(pytest|mypy|ruff)_cache|__pycache__|.*\.egg-info")
_PROJECT_FILES = ("setup.py", "setup.cfg", "pyproject.toml", "CMakeLists.txt", "MANIFEST.in")
_BUILD_OUTPUT = re.compile(r"lib|(lib|temp|bdist)\.\w+-.*|scripts-3.*|cp3\d+.*|CMakeCache\.txt")


def source_digest(folder: Path) -> str:
    """Return a sha256 of the names and contents of the source files."""
    return fingerprint({str(path.relative_to(folder)): sha256_file(path) for path in _walk(folder) if path.is_file()})


def copy_sources(folder: Path, copy: Path) -> Path:
    """Make a copy to build in, since a build writes into its folder."""
    copy.mkdir(parents=True)
    for path in _walk(folder):
        if path.is_dir():
            (copy / path.relative_to(folder)).mkdir()
        elif path.is_file():
            shutil.copy2(path, copy / path.relative_to(folder))
    return copy


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield all but the by-products, parents first. Links are followed, unless they lead in a circle."""
    above |= {folder.resolve()}
    for path in sorted(folder.iterdir()):
        if not _is_by_product(path) and Path(os.path.realpath(path)) not in above:
            yield path
            if path.is_dir():
                yield from _walk(path, above)


def _is_by_product(path: Path) -> bool:
    if path.name == "build" and path.is_dir():
        return _is_build_output(path)
    is_cache = path.name.endswith("_cache") and (path / "CACHEDIR.TAG").exists()
    return is_cache or bool(_MADE_BY_TOOLS.fullmatch(path.name))


def _is_build_output(folder: Path) -> bool:
    """Return whether a folder named build holds a build's output, and not a subpackage or the build's own scripts."""
    project_files = [path for name in _PROJECT_FILES if (path := folder.with_name(name)).is_file()]
    inside = [each.name for each in folder.iterdir()]
    if not project_files or "__init__.py" in inside:
        return False
    is_named = any(re.search(rb"""\bbuild["'/]""", path.read_bytes()) for path in project_files)
    return any(map(_BUILD_OUTPUT.fullmatch, inside)) or not (is_named or any(name.endswith(".py") for name in inside))
