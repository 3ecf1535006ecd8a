"""A copy of the project's code as it was at submission. containers/snapshot/ makes Python import from it."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln.image.project import working_copy
from torchkiln.project.model import Project
from torchkiln.spec.own_package import OwnPackage
from torchkiln.system.assets import CONTAINERS
from torchkiln.system.files import fingerprint, overwrite, remove_tree, sha256, sha256_file

_HOOK = CONTAINERS / "snapshot/sitecustomize.py"
_SOURCES = (".py", ".so", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx")
_SCRIPTS = (".sh", ".bash")
_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")
_LARGEST_SETTINGS = 1 << 20
# Each mount takes a moment at every start. Files beyond these are mounted only if they have changed by then.
_MOST_MOUNTED = 200


@dataclass(frozen=True)
class Snapshot:
    root: Path
    folder: Path
    files: dict[str, bytes]
    """This has each file's content by its path in the project."""

    @property
    def code(self) -> Path:
        return self.folder / "code"

    def write(self) -> None:
        """Jobs with the same code share one folder, which appears whole or not at all."""
        if self.folder.exists():
            return
        draft = self.folder.with_name(f".{self.folder.name}.{os.getpid()}.part")
        try:
            for name, content in self.files.items():
                overwrite(draft / "code" / name, content, (self.root / name).stat().st_mode & 0o777)
            overwrite(draft / "python" / _HOOK.name, _HOOK.read_bytes())
            sums = [f"{sha256([content])}  {name}\n" for name, content in self.files.items()]
            others = sorted((name for name in self.files if not name.endswith(_SOURCES)), key=lambda n: n.count("/"))
            overwrite(draft / "SHA256SUMS", "".join(sums))
            overwrite(draft / "mounted", "".join(f"{name}\n" for name in others[:_MOST_MOUNTED]))
            (draft / "project").symlink_to(self.root)
            draft.rename(self.folder)
        except OSError:
            if not self.folder.exists():  # else another submission was quicker
                raise
        finally:
            remove_tree(draft)


def take_snapshot(project: Project, store: Path, packages: Iterable[OwnPackage], command: Sequence[str]) -> Snapshot:
    """Read the code now. It goes into a folder of `store` when the snapshot is written."""
    root = project.root
    named = {Path(os.path.normpath(project.cwd / word)) for word in re.findall(r"""[^\s='"]+""", " ".join(command))}
    chosen = named | working_copy.tracked_files(project)
    # A script that the command names is code even if git ignores it.
    candidates = {*working_copy.own_files(project, packages), *(path for path in named if path.is_relative_to(root))}
    code = (path for path in candidates if _is_code(path, path.relative_to(root), is_chosen=path in chosen))
    files = {str(path.relative_to(root)): path.read_bytes() for path in working_copy.within_limits(project, code)}
    contents = {name: sha256([content]) for name, content in files.items()}
    return Snapshot(root, store / fingerprint([str(root), sha256_file(_HOOK), contents])[:12], files)


def _is_code(path: Path, inside: Path, *, is_chosen: bool) -> bool:
    """Programs also write YAML and JSON, and a file in the snapshot cannot be written, so those need more evidence."""
    if not os.path.isfile(path) or not str(inside).isprintable() or re.search(r'["\\]', str(inside)):  # noqa: PTH113
        return False
    if path.suffix in (*_SOURCES, *_SCRIPTS):
        return True
    if path.stat().st_size > _LARGEST_SETTINGS:
        return False
    if not path.suffix:
        return os.access(path, os.X_OK) and path.read_bytes().startswith(b"#!")
    if any(folder.startswith("conf") for folder in inside.parent.parts):
        return path.suffix in (*_SETTINGS, ".json")
    is_settings = path.suffix in _SETTINGS or (path.suffix == ".json" and bool(re.search("conf|cfg|param", path.stem)))
    return is_settings and (is_chosen or len(inside.parts) == 1)
