"""The import rules in docs/architecture.md."""

import ast
import sys

import pytest

from tests.support.user import REPOSITORY

PACKAGE = REPOSITORY / "src/torchkiln"
STEPS = ["spec", "lock", "dockerfile", "image", "runtime", "results", "cluster", "cli", "__main__.py"]
ONLY_IN = {"invoke": "cli", "subprocess": "process.py", "torch": None, "bench": None}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def rank(part):
    return STEPS.index(part) if part in STEPS else -1


def test_imports_point_one_way():
    broken = []
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE).parts[0]
        for top, *rest in imports(path):
            if ONLY_IN.get(top, place) != place or (top == "torchkiln" and rank(rest[0]) > rank(place)):
                broken.append(f"{path.name} imports {top} {rest}")
    assert broken == []


@pytest.mark.parametrize("path", sorted((REPOSITORY / "bench").rglob("*.py")), ids=lambda path: path.name)
def test_bench_needs_only_the_standard_library_and_torch(path):
    assert {parts[0] for parts in imports(path)} <= {*sys.stdlib_module_names, "torch"}
