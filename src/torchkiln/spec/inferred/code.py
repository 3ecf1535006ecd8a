"""A project's Python files, and what they import. The code is parsed, and never run."""

import ast
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from torchkiln.project.model import Project
from torchkiln.spec.rules import IMPLIED, MODULES
from torchkiln.system.assets import is_torchkilns_own_clone
from torchkiln.system.text import Origin

_MOST_FILES, _MOST_BYTES = 5000, 1 << 20
_NO_CODE = re.compile(r"\..*|__pycache__|node_modules|site-packages")
# What these import is needed for working on the project, and not for running it.
_SIDE_CODE = re.compile(
    r"(.*/)?((docs?|tests?|testing|build)/.*|setup\.py|conftest\.py|test_[^/]*|[^/]*_test\.py|tasks\.py|noxfile\.py)"
)
# The host's own list lacks those of other Pythons.
STANDARD = sys.stdlib_module_names | {"tomllib", "distutils", "imp", "cgi", "imghdr", "audioop", "annotationlib"}


@dataclass(frozen=True)
class Import:
    path: str
    """This is the module's dotted name. That of a relative import starts with its dots."""
    name: str
    """`from PATH import NAME` takes this from the module."""
    origin: Origin
    is_deferred: bool
    """This says whether it is in a function, and so does not run when its file is loaded."""

    @property
    def module(self) -> str:
        """Return the top-level module."""
        return self.path.partition(".")[0]

    @property
    def package(self) -> str:
        """Return the package that supplies it. For a module that rules.toml does not know, this is only a guess."""
        return MODULES.get(self.module, self.module.replace("_", "-").lower())

    def __str__(self) -> str:
        return f"from {self.path} import {self.name}" if self.name else f"import {self.path}"


class Code:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.imports_in = cache(self._parse)

    @cached_property
    def files(self) -> list[Path]:
        """Return the modules, compiled ones too, from the top down. torchkiln's own are no code of the starter's."""
        found = () if is_torchkilns_own_clone(self.project.root) else _python_files(self.project)
        return sorted(found, key=lambda path: len(path.parts))

    @cached_property
    def sources(self) -> list[Path]:
        """Return the files that serve to run the project, which leaves out tests, docs and the like."""
        return [p for p in self.files if p.suffix == ".py" and not _SIDE_CODE.fullmatch(self.project.relative(p))]

    @cached_property
    def own_modules(self) -> set[str]:
        """Return the names that the project itself supplies.

        Research code adds its folders to sys.path freely, so any of its names can be a module. But a file such as
        loggers/wandb.py inside a package does not stand for the well-known module that it is named after.
        """
        root, own = self.project.root, {"__main__"}
        packages = {path.parent for path in self.files if path.name == "__init__.py"} - {root, root / "src"}
        for path in {each for file in self.files for each in (file, *file.parents) if root in each.parents}:
            name = path.name.partition(".")[0]
            if name not in MODULES or not packages.intersection(path.parents):
                own.add(name)
        return own

    def third_party_imports(self, known: Collection[str] = (), files: Collection[Path] | None = None) -> list[Import]:
        """Return the first import of each module that must be there, short of the `known` ones and the project's."""
        settled = {"", *self.own_modules, *known, *STANDARD}
        found: dict[str, Import] = {}
        for path in self.sources if files is None else files:
            # Parsing is slow, and most files import nothing new.
            lines = "\n".join(re.findall(r"(?m)^[ \t]*(?:from +[\w.]+|import .*)", self.text_of(path)))
            named = set(re.findall(r"(?:from|import|,)[ \t]+(\w+)", lines))
            if named.union(module for part, module in IMPLIED.items() if part in lines) - settled - found.keys():
                for each in (each for each in self.imports_in(path) if each.module not in settled):
                    found.setdefault(each.module, each)
        return sorted(found.values(), key=lambda each: each.module)

    def text_of(self, path: Path) -> str:
        return _source(path).decode("utf-8-sig", errors="replace")

    def _parse(self, path: Path) -> list[Import]:
        with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            written = _required(ast.parse(_source(path)), self.project.label(path), is_deferred=False)
            return [each for statement in written for each in (*_implied_by(statement), statement)]
        return []


def _implied_by(written: Import) -> Iterator[Import]:
    for part, module in IMPLIED.items():
        if f"{written.path}.{written.name}.".startswith(f"{part}."):
            yield replace(written, path=module, name="")


def _source(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes() if path.is_file() and path.stat().st_size <= _MOST_BYTES else b""
    return b""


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


def _required(node: ast.AST, file: str, *, is_deferred: bool) -> Iterator[Import]:
    if isinstance(node, ast.Import):
        yield from (Import(alias.name, "", Origin(file, node.lineno), is_deferred) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        path, origin = "." * node.level + (node.module or ""), Origin(file, node.lineno)
        yield from (Import(path, alias.name.strip("*"), origin, is_deferred) for alias in node.names)
    elif not (isinstance(node, ast.expr) or _is_optional(node)):
        is_deferred |= isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        for child in ast.iter_child_nodes(node):
            yield from _required(child, file, is_deferred=is_deferred)


def _is_optional(node: ast.AST) -> bool:
    if isinstance(node, ast.Try):
        return any(
            not each.type or re.search("Import|Module|Exception", ast.unparse(each.type)) for each in node.handlers
        )
    if isinstance(node, ast.With):
        return "suppress(" in ast.unparse(node.items[0].context_expr)
    return isinstance(node, ast.Match) or (isinstance(node, ast.If) and "__name__" not in ast.unparse(node.test))
