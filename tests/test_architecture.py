"""The import rules in docs/architecture.md. Imports inside functions and for type checking count too."""

import ast
import re
import sys
from graphlib import TopologicalSorter

import pytest

from tests.support.user import REPOSITORY

PACKAGE = REPOSITORY / "src/torchkiln"
STEPS = [
    *("__init__", "system", "catalog", "net", "project", "conda", "spec", "lock", "dockerfile", "image"),
    *("packs", "runtime", "results", "watch", "cluster", "runs", "workflows", "cli", "__main__"),
]
ONLY_IN = {"invoke", "subprocess", "torch", "bench"}
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def own_imports(path):
    """Yield the modules of ours that a file imports, named as in MODULES."""
    for top, *rest in imports(path):
        if top == "torchkiln":
            yield next(name for name in (tuple(rest), tuple(rest[:-1]), (*rest[:-1], "__init__")) if name in MODULES)


def rank(module):
    return STEPS.index(module[0])


def test_imports_point_one_way():
    assert [
        (name, other) for name, path in MODULES.items() for other in own_imports(path) if rank(other) > rank(name)
    ] == []


def test_some_libraries_stay_in_one_place():
    used = {(name[0], top) for name, path in MODULES.items() for top, *_ in imports(path) if top in ONLY_IN}
    assert used == {("cli", "invoke"), ("system", "subprocess")}


def test_no_module_is_loose():
    assert {path.name for path in PACKAGE.glob("*.*")} == {"__init__.py", "__main__.py"}


@pytest.mark.parametrize("depth", [1, 9], ids=["between folders", "between modules"])
def test_there_is_no_cycle(depth):
    graph = {}
    for name, path in MODULES.items():
        graph.setdefault(name[:depth], set()).update({other[:depth] for other in own_imports(path)} - {name[:depth]})
    assert set(TopologicalSorter(graph).static_order()) == graph.keys()


def test_only_the_cli_prints():
    assert {name[0] for name, path in MODULES.items() if re.search(r"(?<![\w.])print\(", path.read_text())} == {"cli"}


def test_the_files_that_the_architecture_page_names_exist():
    named = re.findall(r"`([\w/]+(?:\.\w+|/))`", (REPOSITORY / "docs/architecture.md").read_text())
    assert len(named) > 20
    assert [name for name in named if not ((PACKAGE / name).exists() or (REPOSITORY / name).exists())] == []


@pytest.mark.parametrize("path", sorted((REPOSITORY / "bench").rglob("*.py")), ids=lambda path: path.name)
def test_bench_needs_only_the_standard_library_and_torch(path):
    assert {parts[0] for parts in imports(path)} <= {*sys.stdlib_module_names, "torch"}


def test_the_watcher_needs_only_the_standard_library():
    files = (PACKAGE / "watch").rglob("*.py")
    assert {parts[0] for path in files for parts in imports(path)} <= sys.stdlib_module_names
