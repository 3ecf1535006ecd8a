"""Which files in the project's folder are the user's own, and which commit they are from."""

import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from rich import filesize

from torchkiln.project.model import Project
from torchkiln.spec.own_package import OwnPackage
from torchkiln.system import process
from torchkiln.system.errors import InputError

_MOST_BYTES, _MOST_FILES = 200 * 10**6, 20_000
# git ignores these, and yet the package needs them. Any other ignored module may hold a secret.
_BUILT_MODULE = re.compile(r".*(\.so|/_version\.py|_pb2(_grpc)?\.py)")
_ENVIRONMENT = ("pyvenv.cfg", "conda-meta/history")


def head_commit(project: Project) -> str | None:
    return "".join(_git(project.root, "rev-parse", "--verify", "--quiet", "HEAD")).strip() or None


def edited_files(project: Project) -> set[Path]:
    """Return the user's files that git tracks and that differ from the last commit."""
    changed = _git(project.root, "diff", "-z", "--name-only", "--relative", "--no-ext-diff", "--no-renames", "HEAD")
    return {path for name in changed if not is_ours(project, path := project.root / name)}


def check_out(project: Project, commit: str, folder: Path) -> bool:
    """Write the project's files as a commit has them into a folder, and return whether git has that commit."""
    prefix = "".join(_git(project.root, "rev-parse", "--show-prefix")).removesuffix("\n")
    git_folder = "".join(_git(project.root, "rev-parse", "--absolute-git-dir")).removesuffix("\n")
    if not git_folder:
        return False
    with project.cache.scratch() as work:  # an index of its own leaves the user's alone
        git = ["git", "-C", str(folder), f"--git-dir={git_folder}", "--work-tree=."]
        argv = [*git, "read-tree", "--reset", "-u", "--no-recurse-submodules", f"{commit}:{prefix}"]
        return process.capture(argv, env=os.environ | {"GIT_INDEX_FILE": str(work / "index")}).code == 0


def tracked_files(project: Project) -> set[Path]:
    return {project.root / name for name in _git(project.root, "ls-files", "-z", "--recurse-submodules")}


def own_files(
    project: Project, packages: Iterable[OwnPackage], wanted: Callable[[str], object] = bool
) -> Iterator[Path]:
    """Yield the files and links that git tracks or would add, and the modules that a build has put into the packages.

    Of those that git does not track, `wanted` chooses by the path, which keeps a large data set cheap.
    """
    root = project.root
    tops = (init.parent for each in packages for top in each.folders for init in (root / top).glob("*/__init__.py"))
    built = (path for top in tops for path in _walk(project, top, _BUILT_MODULE.fullmatch))
    for listing in (_listed(project, root, wanted), built):
        yield from (path for path in listing if not is_ours(project, path))


def _listed(project: Project, folder: Path, wanted: Callable[[str], object]) -> Iterator[Path]:
    """Yield what git lists. A hidden file that it does not track, such as .env, is more likely a secret than code."""
    tracked, untracked = _git(folder, "ls-files", "-z"), ("ls-files", "-z", "--others", "--exclude-standard")
    if tracked:
        others = _git(folder, *untracked)
    elif (folder / ".gitignore").is_file() and shutil.which("git"):  # it holds outside a repository too
        with project.cache.scratch() as empty:
            _git(empty, "init", "--quiet")
            others = _git(folder, f"--git-dir={empty}/.git", "--work-tree=.", *untracked)
    else:
        yield from _walk(project, folder, wanted)
        return
    visible = (name for name in others if "/." not in f"/{name}" and "__pycache__" not in name)
    environments = tuple(
        name.removesuffix(sign) for name in others for sign in _ENVIRONMENT if name.endswith(f"/{sign}")
    )
    for name in [*tracked, *(name for name in visible if name.endswith("/") or wanted(name))]:
        if not name.startswith(environments):
            is_a_submodule = (folder / name).is_dir() and not (folder / name).is_symlink()
            yield from _listed(project, folder / name, wanted) if is_a_submodule else [folder / name]


def _walk(project: Project, folder: Path, wanted: Callable[[str], object]) -> Iterator[Path]:
    if any(os.path.exists(folder / sign) for sign in _ENVIRONMENT) or not os.access(folder, os.R_OK):  # noqa: PTH110
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if not entry.is_dir(follow_symlinks=False):
            yield from [Path(entry)] if wanted(entry.path.removeprefix(f"{project.root}/")) else []
        elif not is_ours(project, Path(entry)):
            yield from _walk(project, Path(entry), wanted)


def is_ours(project: Project, path: Path) -> bool:
    """Return whether a path is a lock, an image or another thing that torchkiln wrote."""
    settings = project.settings
    ours = [settings.out_dir, settings.logs_dir, settings.results_dir, settings.runs_dir]
    ours += [settings.cache, settings.models_dir]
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
