"""Where a project is started, and which outside modules are imported on the way in."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchkiln.spec.inferred.code import STANDARD, Code, Import
from torchkiln.spec.inferred.instructions import instructions
from torchkiln.spec.own_package import SCRIPT_GROUPS, OwnPackage
from torchkiln.spec.rules import matches

_LAUNCH = re.compile(r"\b(?:python[\d.]*|torchrun|deepspeed|accelerate launch)\s.*")
_MAIN = re.compile(r"(pre)?train|main|run(?![a-z])")
_NOT_THE_CORE = re.compile(
    r"(?i)(.*/)?(examples?|demos?|tutorials?|notebooks?|benchmarks?|(third|3rd)[_-]?party|extern(al)?s?|vendor|submodules"
    r"|legacy|deprecated|contrib)/"
)


def core_files(code: Code) -> list[Path]:
    """Return the sources without examples and others' code, which count only where an entry point leads to them."""
    return [path for path in code.sources if not _NOT_THE_CORE.match(code.project.relative(path))]


def startup_imports(code: Code, packages: Sequence[OwnPackage] = ()) -> dict[str, list[Import]]:
    """Return, for each entry point, the outside imports that run when it is loaded, through the project's own files."""
    root = code.project.root
    folders = [root, root / "src", *(root / folder for package in packages for folder in package.folders)]
    starts = dict.fromkeys(_entry_points(code, packages, folders))
    return {code.project.label(start): list(_outside_imports(code, start, folders)) for start in starts}


def _entry_points(code: Code, packages: Sequence[OwnPackage], folders: Sequence[Path]) -> list[Path]:
    """Return the scripts that the README starts, those at the top or with a usual name, and the own packages."""
    root, sources = code.project.root, set(code.sources)
    core = [path for path in core_files(code) if path != root / "__init__.py"]
    scripts = [path for path in core if path.parent == root or _is_a_main_script(code, path)]
    found = [*_started_by_readme(code, folders), *sorted(scripts, key=lambda path: not _MAIN.match(path.name))]
    for package in packages:
        targets = (each for group in SCRIPT_GROUPS for each in package.entry_points.get(group, {}).values())
        found += [path for each in targets for path in _files_of(each.partition(":")[0].strip(), folders)[-1:]]
    if packages or not found:
        found += [path for path in core if path.stem in ("__init__", "__main__") and path.parents[1] in folders]
    found = [path for path in found if path in sources and not _is_for_a_service(code, path)]
    return found or [path for path in core if "__main__" in code.text_of(path)] or core


def _is_for_a_service(code: Code, path: Path) -> bool:
    outside = (each.module for each in code.imports_in(path) if each.module not in code.own_modules)
    return any(matches("pip.hosted", module) for module in outside)


def _is_a_main_script(code: Code, path: Path) -> bool:
    is_named_so = code.project.root in path.parents[:3] and _MAIN.match(path.name)
    return bool(is_named_so) and (path.stem in ("train", "main") or "__main__" in code.text_of(path))


def _started_by_readme(code: Code, folders: Sequence[Path]) -> Iterator[Path]:
    for line in instructions(code.project.root):
        for command in () if line.is_optional else _LAUNCH.findall(line.text):
            yield from (code.project.root / name for name in re.findall(r"\s([\w./-]+\.py)\b", command)[:1])
            for module in re.findall(r"\s-m ([\w.]+)", command):
                yield from _files_of(f"{module}.__main__", folders)[-1:]


def _outside_imports(code: Code, start: Path, folders: Sequence[Path]) -> Iterator[Import]:
    loaded = [start]
    for file in loaded:
        for each in (each for each in code.imports_in(file) if not each.is_deferred):
            dotted = f"{each.path}.{each.name}"
            if dots := len(each.path) - len(each.path.lstrip(".")):
                own = _files_of(dotted, file.parents[dots - 1 : dots])
            elif each.module in STANDARD or each.module not in code.own_modules:
                yield each
                continue
            else:
                own = _files_of(dotted, [start.parent, *folders, *(p for p in file.parents if folders[0] in p.parents)])
            loaded += [path for path in own if path not in loaded]


def _files_of(dotted: str, folders: Sequence[Path]) -> list[Path]:
    """Return the files that importing a name runs, in the first of the folders that has any."""
    parts = [part for part in dotted.split(".") if part]
    for folder in folders:
        stems = [folder.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
        if found := [path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()]:
            return found
    return []
