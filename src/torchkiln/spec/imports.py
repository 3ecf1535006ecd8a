"""The third-party modules that a repository's code imports. The code is parsed, and never run."""

import ast
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.spec.rules import MODULES
from torchkiln.system.text import Origin

_MOST_FILES, _MOST_BYTES = 5000, 1 << 20
_NO_CODE = re.compile(r"\..*|__pycache__|node_modules|site-packages")
# What these import is needed for working on the project, and not for running it.
_SIDE_CODE = re.compile(
    r"(.*/)?((docs?|tests?|testing|build)/.*|setup\.py|conftest\.py|test_[^/]*|[^/]*_test\.py|tasks\.py|noxfile\.py)"
)
# The host's own list lacks those of other Pythons.
_STANDARD = sys.stdlib_module_names | {
    "tomllib",
    "distutils",
    "imp",
    "cgi",
    "imghdr",
    "audioop",
    "annotationlib",
    "__main__",
}


@dataclass(frozen=True)
class Import:
    module: str
    origin: Origin
    """This is the first place that imports it."""

    @property
    def package(self) -> str:
        """Return the package that supplies it, which for most modules has the same name."""
        return MODULES.get(self.module, self.module.replace("_", "-").lower())


def third_party_imports(project: Project, known: Collection[str] = ()) -> list[Import]:
    """Return the imports that must succeed, short of the `known` modules and of the repository's own."""
    files = list(_python_files(project))
    # Research code adds its folders to sys.path freely, so any of its names can be a module.
    own = {part.partition(".")[0] for path in files for part in path.relative_to(project.root).parts}
    settled = {*own, *known, *_STANDARD}
    found: dict[str, Import] = {}
    for path in sorted(files, key=lambda path: len(path.parts)):
        if path.suffix == ".py" and not _SIDE_CODE.fullmatch(project.relative(path)):
            for module, line in _imports_in(path, settled):
                found.setdefault(module, Import(module, Origin(project.label(path), line)))
    return sorted(found.values(), key=lambda each: each.module)


def _python_files(project: Project) -> Iterator[Path]:
    settings, count = project.settings, 0
    ours = {settings.out_dir, settings.cache, settings.logs_dir, settings.models_dir}
    for parent, folders, names in os.walk(project.root):
        count += 1 + sum(name.endswith(".py") for name in names)
        if count > _MOST_FILES:
            return
        is_an_environment = "pyvenv.cfg" in names or "conda-meta" in folders
        folders[:] = sorted(
            n for n in folders if not (is_an_environment or _NO_CODE.fullmatch(n) or Path(parent, n) in ours)
        )
        yield from (Path(parent, name) for name in sorted(names) if name.endswith((".py", ".pyx", ".so")))


def _imports_in(path: Path, settled: Collection[str]) -> Iterator[tuple[str, int]]:
    with suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        source = path.read_bytes() if path.stat().st_size <= _MOST_BYTES else b""
        # Parsing is slow, and most files import nothing new.
        named = re.findall(
            rb"(?:from|import|,)[ \t]+(\w+)", b"\n".join(re.findall(rb"(?m)^\s*(?:from +\w+|import .*)", source))
        )
        if any(name.decode() not in settled for name in named):
            yield from ((module, line) for module, line in list(_required(ast.parse(source))) if module not in settled)


def _required(node: ast.AST) -> Iterator[tuple[str, int]]:
    if isinstance(node, ast.Import):
        yield from ((alias.name.partition(".")[0], node.lineno) for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module.partition(".")[0], node.lineno
    elif not _is_optional(node):
        for child in ast.iter_child_nodes(node):
            yield from _required(child)


def _is_optional(node: ast.AST) -> bool:
    if isinstance(node, ast.Try):
        return any(
            not each.type or re.search("Import|Module|Exception", ast.unparse(each.type)) for each in node.handlers
        )
    if isinstance(node, ast.With):
        return "suppress(" in ast.unparse(node.items[0].context_expr)
    return isinstance(node, ast.If) and bool(
        re.search(r"(?i)TYPE_CHECKING|available|has_|find_spec|platform|version_info", ast.unparse(node.test))
    )
