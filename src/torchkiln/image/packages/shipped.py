"""The files that torchkiln itself puts into an image: bench/, the base's lock, and the scripts in containers/."""

from collections.abc import Mapping
from pathlib import Path

from torchkiln.image.manifest import ENVIRONMENT, RECORDS
from torchkiln.image.outputs.image import Image
from torchkiln.system.assets import BENCH, CONTAINERS
from torchkiln.system.errors import InputError
from torchkiln.system.files import overwrite, stays_inside

BASE_LOCK = f"{RECORDS}/base"
DOCKER_ENTRYPOINT = ".singularity.d/docker-entrypoint"
_ENROOT_START = "etc/rc"
# Another base keeps its own system files and its entry point.
_ON_ANY_BASE = (".singularity.d/env/96-torchkiln.sh", ".singularity.d/test", ".singularity.d/runscript.help")


def shipped_files() -> dict[str, bytes]:
    """Return the content of every file that some image gets, by its path in the image."""
    return {
        **read_folder(CONTAINERS / "root", ""),
        **read_folder(CONTAINERS / "prefix", ENVIRONMENT),
        **read_folder(CONTAINERS / "base", BASE_LOCK),
        **read_folder(BENCH, f"{RECORDS}/bench", "*.py"),
        DOCKER_ENTRYPOINT: (CONTAINERS / "docker/entrypoint").read_bytes(),
        _ENROOT_START: (CONTAINERS / "enroot/rc").read_bytes(),
    }


def belongs_in(path: str, output: type[Image], *, builtin_base: bool) -> bool:
    """Return whether a shipped file goes into an image of this output."""
    if path == DOCKER_ENTRYPOINT:
        return output.has_entrypoint
    if path == _ENROOT_START:
        return output.kind == "sqsh"
    in_environment = path.startswith(ENVIRONMENT) and not path.startswith(BASE_LOCK)
    return in_environment or (output.has_base and (builtin_base or path in _ON_ANY_BASE))


def read_folder(folder: Path, place: str, pattern: str = "*") -> dict[str, bytes]:
    files = sorted(path for path in folder.rglob(pattern) if path.is_file())
    return {str(place / path.relative_to(folder)): path.read_bytes() for path in files}


def write_files(files: Mapping[str, bytes], root: Path) -> None:
    for path, content in files.items():
        if not stays_inside(root / path, root):  # `verify` takes these paths from the image
            raise InputError(f"the image lists a file outside itself: {path}", "distrust this image")
        # An installed wheel may have lost the modes.
        overwrite(root / path, content, 0o755 if content.startswith(b"#!") else 0o644)
