"""The order in which the builds of one name have been current, which is what NAME~1 goes by."""

from contextlib import suppress
from pathlib import Path

from torchkiln.system.errors import InputError
from torchkiln.system.files import write_atomic
from torchkiln.system.records import Record, read_record


class _History(Record):
    builds: tuple[str, ...]
    """These are file names under builds/, the newest first."""


def split_name(path: Path) -> tuple[str, str]:
    """Return an image's file name without its suffix, and the suffix."""
    suffix = ".oci.tar" if path.name.endswith(".oci.tar") else path.suffix
    return path.name.removesuffix(suffix), suffix


def note_current(short_name: Path, stored: Path) -> None:
    names = tuple(dict.fromkeys(path.name for path in (stored, *kept_builds(short_name))))
    write_atomic(_file(short_name), _History(builds=names).to_json())


def kept_builds(short_name: Path) -> list[Path]:
    """Return the builds that are still kept, the current one first. Those with no record go by their age."""
    recorded: tuple[str, ...] = ()
    with suppress(InputError):
        recorded = read_record(_History, _file(short_name), "", "").builds
    name, suffix = split_name(short_name)
    kept = (short_name.parent / "builds").glob(f"{name}-{'[0-9a-f]' * 12}{suffix}")

    def rank(path: Path) -> tuple[bool, int, float]:
        is_current = short_name.exists() and short_name.samefile(path)
        return (
            not is_current,
            recorded.index(path.name) if path.name in recorded else len(recorded),
            -path.stat().st_mtime,
        )

    return sorted(kept, key=rank)


def _file(short_name: Path) -> Path:
    return short_name.with_name(f".{short_name.name}.history.json")


def earlier_bytes(out_dir: Path) -> int:
    """Return the size of the one-file builds that are no longer current."""
    current = {path.stat().st_ino for path in out_dir.glob("[!.]*") if path.is_file()}
    kept = (path.stat() for path in out_dir.glob("builds/[!.]*") if path.is_file())
    return sum(each.st_size for each in kept if each.st_ino not in current)
