"""A copy of the project's code as it was at submission.

The job still runs in the working folder. work.sh mounts the copy of each file that has changed since over it, and
containers/snapshot/ makes Python import from the copy, which also covers a module that is edited or deleted later.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from torchkiln.catalog.target import PYTHONS
from torchkiln.image.project import working_copy
from torchkiln.project.model import Project
from torchkiln.spec.own_package import OwnPackage
from torchkiln.system.assets import CONTAINERS
from torchkiln.system.claims import new_folder
from torchkiln.system.errors import InputError
from torchkiln.system.files import checksum_line, fingerprint, overwrite, sha256, sha256_file

_HOOK = CONTAINERS / "snapshot/sitecustomize.py"
_SOURCE = re.compile(r".*\.(py|pyx|so|sh|bash|c|cc|cpp|cu|cuh|h|hpp)")
_SETTINGS = re.compile(
    r".*\.(ya?ml|toml|ini|cfg|conf|gin|jsonnet)|(.*[/_.-])?(configs?|conf|cfgs?|h?params)([/_.-].*)?\.json"
)
_MAY_BE_CODE = re.compile(rf"{_SOURCE.pattern}|{_SETTINGS.pattern}|(.*/)?[^./]+")
_SETTINGS_FOLDER = re.compile(r"(.*/)?(configs?|conf|cfgs?)/.*")
_DATA = re.compile(r".*\.(csv|tsv|jsonl|log|out|np[yz]|pth?|pkl|ckpt|h5|db|png|jpe?g|pdf|ipynb)")
_LARGEST_OTHER_FILE = 1 << 20
# A folder with more tracked files than this that are neither source nor settings is a data set.
_MOST_OTHER_FILES = 200
# Each mount takes a moment at every start. Files beyond these are mounted only once they have changed.
_MOST_MOUNTED = 200


@dataclass(frozen=True)
class Snapshot:
    root: Path
    folder: Path
    files: dict[str, tuple[bytes, int]]
    """This has each file's content and mode, by its path in the project."""
    mounted: tuple[str, ...]
    """No program writes to these files, so they are mounted even if they have not changed yet."""

    @property
    def code(self) -> Path:
        return self.folder / "code"

    def write(self) -> None:
        """Store the copy, whole or not at all. Jobs with the same code share one folder."""
        if self.folder.exists():
            os.utime(self.folder)  # `clean` spares a snapshot whose job is just being submitted
            return
        with new_folder(self.folder) as draft:
            draft.mkdir(0o700)  # the project may lie where others cannot read it
            for name, (content, mode) in self.files.items():
                overwrite(draft / "code" / name, content, mode)
            overwrite(draft / "python" / _HOOK.name, _HOOK.read_bytes())
            for python in PYTHONS:
                overwrite(draft / f"python/lib/python{python}/site-packages/usercustomize.py", _HOOK.read_bytes())
            sums = (checksum_line(sha256([content]), name) for name, (content, _) in self.files.items())
            overwrite(draft / "SHA256SUMS", b"".join(sums))
            overwrite(draft / "mounted", b"".join(os.fsencode(f"{name}\n") for name in self.mounted))
            (draft / "project").symlink_to(self.root)


def take_snapshot(
    project: Project, store: Path, packages: Iterable[OwnPackage], command: Iterable[str], *, follows_a_job: bool
) -> Snapshot:
    """Read the code now. It goes into a folder of `store` when the snapshot is written."""
    root, tracked = project.root, working_copy.tracked_files(project)
    named = {Path(os.path.normpath(project.cwd / word)) for word in re.findall(r"""[^\s='"]+""", " ".join(command))}
    # A script that the command names is code even if git ignores it.
    scripts = (path for path in named if path.is_relative_to(root) and _is_source(path, path.name))
    listed = {*working_copy.own_files(project, packages, _MAY_BE_CODE.fullmatch), *scripts}
    names = {path: str(path.relative_to(root)) for path in _with_linked_packages(listed)}
    folders = {path.parent for path in tracked} | {root}
    sources = {path for path, name in names.items() if _is_source(path, name)}
    # Programs write settings files too, into folders of their own.
    settings = {
        path
        for path, name in names.items()
        if _SETTINGS.fullmatch(name) and (path.parent in folders or path in named or _SETTINGS_FOLDER.fullmatch(name))
    }
    if follows_a_job:  # that job may write a settings file for this one
        doubtful = {path for path in settings - tracked if not _SETTINGS_FOLDER.fullmatch(names[path])}
        for path in doubtful & named:
            message = f"{names[path]} may be your settings, or a result that the job before this one will write again"
            hint = "to keep it as it is now, `git add` it or move it to configs/; if it is a result, delete it first"
            raise InputError(message, f"{hint}; or give --no-snapshot")
        settings -= doubtful
    others = {path for path in (tracked & names.keys()) - sources - settings if not _DATA.fullmatch(path.name)}
    crowds = Counter(path.parent for path in others)
    small = {
        path for path in (*settings, *(p for p in others if crowds[p.parent] <= _MOST_OTHER_FILES)) if _is_small(path)
    }
    try:
        paths = working_copy.within_limits(project, iter(sources | small))
    except InputError as error:
        raise InputError(error.message, f"{error.hint}; or give --no-snapshot") from error
    files = {names[path]: (path.read_bytes(), path.stat().st_mode & 0o777) for path in paths}
    never_written = {*(tracked & (sources | settings) & set(paths)), *(path for path in sources if path.parent == root)}
    by_need = sorted((names[path] for path in never_written), key=lambda n: (n.endswith(".py"), n.count("/"), n))
    mounted = tuple(by_need[:_MOST_MOUNTED])
    contents = {name: [sha256([content]), mode] for name, (content, mode) in files.items()}
    return Snapshot(
        root, store / fingerprint([str(root), os.getuid(), sha256_file(_HOOK), contents, mounted])[:12], files, mounted
    )


def _with_linked_packages(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield the paths, and the modules of each package among them that is a link, of which git lists only the link."""
    for path in (path for path in paths if not re.search(r"[\n\\]", str(path))):
        yield path
        if os.path.islink(path) and os.path.isfile(path / "__init__.py"):  # noqa: PTH113, PTH114
            yield from path.rglob("*.py")


def _is_source(path: Path, name: str) -> bool:
    if _SOURCE.fullmatch(name):
        return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a long name)
    return not path.suffix and os.access(path, os.X_OK) and _is_small(path) and path.read_bytes().startswith(b"#!")


def _is_small(path: Path) -> bool:
    return os.path.isfile(path) and path.stat().st_size <= _LARGEST_OTHER_FILE  # noqa: PTH113
