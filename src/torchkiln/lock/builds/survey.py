"""What a source tree needs in order to be built, told from its files. None of them is run."""

import ast
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchkiln.spec.readers.setup_files import declared_by_setup
from torchkiln.system.text import parse_toml, read_text

_SCRIPTS = ("setup.py", "setup.cfg", "pyproject.toml", "CMakeLists.txt", "meson.build", "Makefile")
_C_SOURCES = {".c", ".cc", ".cpp", ".cxx", ".cu", ".pyx", ".rs", ".f", ".f90"}
_BUILDS_AN_EXTENSION = re.compile(r"ext[_-]modules|Extension\b|cffi_modules|cythonize|mypyc|build_(ext|clib)")
_NAMES_CUDA = re.compile(r"(?i)cuda|nvcc")
_CONDITIONS = (ast.If, ast.IfExp, ast.Try, ast.FunctionDef, ast.BoolOp, ast.ListComp)
# These are the conda-forge programs that a kind of file calls for.
_PROGRAMS = {
    "CMakeLists.txt": ("cmake <4",),  # CMake 4 refuses the many projects that ask for less than 3.5
    "meson.build": ("pkg-config", "patchelf"),
    "Cargo.toml": ("rust",),
    "configure": ("pkg-config",),
}


@dataclass(frozen=True)
class Survey:
    requires: list[str]
    """It declares these build requirements."""
    imports: set[str]
    """Its setup.py imports these top-level modules."""
    uses_setuptools: bool
    compiles: bool
    fortran: bool
    programs: list[str]
    cuda: Literal["no", "optional", "required"]
    cuda_files: int


def survey(tree: Path, label: str) -> Survey:
    scripts = {name: read_text(tree / name, f"{label}'s {name}") for name in _SCRIPTS if (tree / name).is_file()}
    system = parse_toml(scripts.get("pyproject.toml", ""), f"{label}'s pyproject.toml").get("build-system", {})
    declared, text = declared_by_setup(tree), "\n".join(scripts.values())
    files = [path for path in tree.rglob("*") if ".git" not in path.relative_to(tree).parts]
    suffixes, names = [path.suffix.lower() for path in files], {path.name for path in files}
    compiles = bool(_C_SOURCES & set(suffixes) or _BUILDS_AN_EXTENSION.search(text))
    has_cuda = "CUDAExtension" in text or (".cu" in suffixes and _NAMES_CUDA.search(text))
    return Survey(
        requires=[*system.get("requires", ()), *(declared.setup_requires if declared else ())],
        imports=set(re.findall(r"(?m)^\s*(?:from|import) (\w+)", scripts.get("setup.py", ""))),
        uses_setuptools=system.get("build-backend", "setuptools").startswith("setuptools"),
        compiles=compiles,
        fortran=bool({".f", ".f90"} & set(suffixes)),
        programs=[spec for name, specs in _PROGRAMS.items() if compiles and name in names for spec in specs],
        cuda="no" if not has_cuda else "required" if _always_builds_cuda(scripts.get("setup.py", "")) else "optional",
        cuda_files=suffixes.count(".cu") if has_cuda else 0,
    )


def _always_builds_cuda(script: str) -> bool:
    with suppress(SyntaxError, ValueError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return any(name.endswith("CUDAExtension") for name in _unconditional_calls(ast.parse(script)))
    return False


def _unconditional_calls(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Call):
        yield ast.unparse(node.func)
    is_the_main_block = isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)
    if is_the_main_block or not isinstance(node, _CONDITIONS):
        for child in ast.iter_child_nodes(node):
            yield from _unconditional_calls(child)
