"""Where the shipped folders are: inside the package once installed, at the top of a checkout otherwise."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_TOP = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]

BENCH = _TOP / "bench"
CONTAINERS = _TOP / "containers"
STARTER = _TOP / "envs"
START_LIBRARY = _PACKAGE / "runtime/start.sh"
START_PARTS = tuple(
    START_LIBRARY.with_stem(name) for name in ("runtimes", "slurm_client", "slurm_channel", "slurm_jobs")
)
"""start.sh calls the functions of these files."""
RECORD_LIBRARY = _PACKAGE / "runtime/record.sh"


def is_torchkilns_own_clone(folder: Path) -> bool:
    """Return whether a project is a clone of torchkiln, whose package is not meant for the starter's images."""
    return (folder / "src/torchkiln/__main__.py").is_file()
