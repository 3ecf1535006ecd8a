"""Finding a repository's dependency files wherever they lie, and ranking them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.spec.loader import load_spec
from torchkiln.spec.neighbours import MANIFESTS
from torchkiln.system.errors import InputError
from torchkiln.system.text import read_text

_DEEPEST, _MOST_ENTRIES = 3, 20_000
# The earlier kind wins among the files of one folder.
_KINDS = (
    r".*\.ya?ml",
    r"(.*(req|depend|deps|packages).*|.*\brequirements?/.*)\.(txt|in)",
    r"(.*/)?pyproject\.toml",
    r"(.*/)?pixi\.toml",
    r"(.*/)?Pipfile",
    r"(.*/)?setup\.(py|cfg)",
    rf"(.*/)?({'|'.join(map(re.escape, MANIFESTS))})",
)
_NOT_THE_PROJECT = re.compile(
    r"\..*|__pycache__|node_modules|site-packages|build|dist|data(sets?)?|(third|3rd)[_-]?party|extern(al)?s?|vendor"
    r"|submodules|docs?|tests?|testing|examples?|demos?|tutorials?|notebooks?|benchmarks?|ci",
    re.IGNORECASE,
)
# A file in one of these belongs to the folder above.
_HOLDERS = re.compile(
    r"requirements?|reqs|docker|envs?|environments?|conda|setup|install(ation)?|configs?|scripts", re.IGNORECASE
)
_SIDE_PURPOSE = re.compile(
    r"dev(el|elop|elopment)?|tests?|testing|docs?|readthedocs|lint(ing)?|style|typing|ci|build|optional|extras?|constraints"
    r"|demo|win(dows)?|mac(os)?|osx|mps"
)
_PLAIN = {
    "requirements",
    "requirement",
    "environment",
    "env",
    "conda",
    "base",
    "main",
    "runtime",
    "core",
    "default",
    "common",
    "prod",
}


@dataclass(frozen=True, order=True)
class Candidate:
    rank: tuple[int, ...]
    """The lowest is the best. Two that are equal leave the choice open."""
    path: Path
    is_side_file: bool


def dependency_files(project: Project) -> list[Candidate]:
    """Return the files that list packages, best first."""
    found = []
    for path in _files(project):
        relative = path.relative_to(project.root)
        kind = next(
            (n for n, pattern in enumerate(_KINDS) if re.fullmatch(pattern, str(relative), re.IGNORECASE)), None
        )
        if kind is not None and lists_packages(project, path):
            kind = len(_KINDS) if path.name in MANIFESTS else kind
            words = set(re.findall("[a-z]+[0-9]*", path.stem.lower()))
            depth = sum(not _HOLDERS.fullmatch(name) for name in relative.parts[:-1])
            is_side_file = is_for_a_side_purpose(path.stem)
            fit = 0 if words <= _PLAIN else 1 if words & {"gpu", "cuda", "linux"} else 3 if "cpu" in words else 2
            is_a_source = path.suffix in (".in", ".cfg")
            found.append(
                Candidate((is_side_file, depth, len(relative.parts), kind, fit, is_a_source), path, is_side_file)
            )
    return sorted(found)


def is_for_a_side_purpose(name: str) -> bool:
    """Return whether the name of a file or an extra says that it is for development, docs or another system."""
    return any(map(_SIDE_PURPOSE.fullmatch, re.findall("[a-z]+[0-9]*", name.lower())))


def lists_packages(project: Project, path: Path) -> bool:
    with suppress(InputError):
        text = read_text(path, path.name)
        if not text.strip():
            return False
        if path.suffix in (".yml", ".yaml") and path.name not in MANIFESTS:
            return bool(
                re.search(r"(?m)^dependencies: *(#.*)?(\[|\n(\s*(#.*)?\n)*\s*- +(?!name:|role:|repository:))", text)
            )
        if path.name in ("setup.py", "setup.cfg") and not re.search(
            "install_requires" if path.suffix == ".py" else r"(?m)^install_requires", text
        ):
            return False
    try:
        spec = load_spec(project.root, path, platform=project.platform, alone=True)
    except InputError as error:  # which matters only if it is the one that is chosen
        if "declares dependencies" in error.message:
            return False
        if path.name in ("setup.py", "setup.cfg"):
            return True
        return bool(re.search(r"(?i)requirement|Pipfile|pixi|^pyproject|lock", str(path.relative_to(project.root))))
    return bool(spec.pip or spec.conda or spec.refusals or any(pin.requested for pin in spec.torch))


def _files(project: Project) -> Iterator[Path]:
    settings, seen = project.settings, 0
    ours = {settings.out_dir, settings.results_dir, settings.logs_dir, settings.cache}
    for parent, folders, names in os.walk(project.root):
        folder, seen = Path(parent), seen + len(names)
        if seen > _MOST_ENTRIES:
            return
        is_an_environment = {"pyvenv.cfg", "lock.json", "conda-meta"} & {*names, *folders} and folder != project.root
        goes_deeper = len(folder.relative_to(project.root).parts) < _DEEPEST and not is_an_environment
        folders[:] = sorted(
            n for n in folders if goes_deeper and not _NOT_THE_PROJECT.fullmatch(n) and folder / n not in ours
        )
        yield from (
            folder / name
            for name in ([] if is_an_environment else names)
            if not name.startswith(".") and (folder / name).is_file()
        )
