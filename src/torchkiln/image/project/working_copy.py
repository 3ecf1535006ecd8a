"""Which files in the project's folder are the user's own, and which commit they are from."""

import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from rich import filesize

from torchkiln.project.model import Project
from torchkiln.spec.own_package import OwnPackage
from torchkiln.system import process
from torchkiln.system.errors import InputError

_MOST_BYTES, _MOST_FILES = 200 * 10**6, 20_000


def head_commit(project: Project) -> str | None:
    return "".join(_git(project.root, "rev-parse", "--verify", "--quiet", "HEAD")).strip() or None


def has_edits(project: Project) -> bool:
    """Return whether a file that git tracks differs from the last commit."""
    changed = _git(project.root, "diff", "-z", "--name-only", "--relative", "--no-ext-diff", "HEAD")
    return not all(_is_ours(project, project.root / name) for name in changed)


def tracked_files(project: Project) -> set[Path]:
    return {project.root / name for name in _git(project.root, "ls-files", "-z", "--recurse-submodules")}


def own_files(project: Project, packages: Iterable[OwnPackage]) -> Iterator[Path]:
    """Yield the files and links that git does not ignore, and the modules that a build has put into the packages."""
    root = project.root
    tops = (init.parent for each in packages for top in each.folders for init in (root / top).glob("*/__init__.py"))
    built = (path for top in tops for path in _walk(project, top) if path.suffix in (".py", ".so"))
    for listing in (_listed(project, root), built):
        yield from (path for path in listing if not _is_ours(project, path))


def _listed(project: Project, folder: Path) -> Iterator[Path]:
    """A hidden file that git does not track, such as .env, is more likely a secret than code."""
    tracked = _git(folder, "ls-files", "-z")
    if not tracked:
        yield from _walk(project, folder)
        return
    others = _git(folder, "ls-files", "-z", "--others", "--exclude-standard")
    for name in [*tracked, *(name for name in others if "/." not in f"/{name}" and "__pycache__" not in name)]:
        is_a_submodule = (folder / name).is_dir() and not (folder / name).is_symlink()
        yield from _listed(project, folder / name) if is_a_submodule else [folder / name]


def _walk(project: Project, folder: Path) -> Iterator[Path]:
    if (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists():
        return
    for path in sorted(folder.iterdir()):
        if not (path.name.startswith(".") or path.name == "__pycache__" or _is_ours(project, path)):
            yield from _walk(project, path) if path.is_dir() and not path.is_symlink() else [path]


def _is_ours(project: Project, path: Path) -> bool:
    """The image has its lock already, and must not take in the image before it."""
    settings = project.settings
    ours = (settings.out_dir, settings.logs_dir, settings.results_dir, settings.cache, settings.models_dir)
    in_a_lock = path.parent.parent == settings.envs_dir and path.with_name("lock.json").exists()
    return in_a_lock or any(path.is_relative_to(folder) for folder in ours if folder != project.root)


def within_limits(project: Project, paths: Iterator[Path]) -> list[Path]:
    sizes, total = dict[Path, int](), 0
    for path in (path for path in paths if path not in sizes):
        total += sizes.setdefault(path, path.stat().st_size)
        if total > _MOST_BYTES or len(sizes) > _MOST_FILES:
            weights = Counter[str]()
            for each, size in sizes.items():
                weights[each.relative_to(project.root).parts[0]] += size if total > _MOST_BYTES else 1
            limits = f"{filesize.decimal(_MOST_BYTES)} and {_MOST_FILES} files"
            message = f"the project is over the limit of {limits}; most of it is in {weights.most_common(1)[0][0]}"
            raise InputError(message, "list data and checkpoints in .gitignore, or move them out, and bind them")
    return sorted(sizes)


def _git(folder: Path, *arguments: str) -> list[str]:
    """Return the entries that git prints. Outside a repository there are none."""
    if not shutil.which("git"):
        return []
    done = process.capture(["git", "-C", folder, *arguments], env=os.environ | {"GIT_OPTIONAL_LOCKS": "0"})
    return [entry for entry in done.stdout.split("\0") if entry]
