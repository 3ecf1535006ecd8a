"""What setup.py and setup.cfg declare, found without running them."""

import ast
import configparser
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from torchkiln.text import read_text


@dataclass
class SetupMetadata:
    file: Path
    name: str = ""
    version: str = ""
    install_requires: list[str] = field(default_factory=list)
    extras_require: dict[str, list[str]] = field(default_factory=dict)
    python_requires: str = ""
    setup_requires: list[str] = field(default_factory=list)
    read_files: list[Path] = field(default_factory=list)
    """The dependencies were read from these files too."""
    indirect: list[str] = field(default_factory=list)
    """These are among the requirements, but were appended to the list or came through setup(**options)."""
    complete: bool = True
    """This is false if the dependencies are computed in a way that cannot be followed."""

    def requires(self, extras: Iterable[str]) -> list[str]:
        return self.install_requires + [line for extra in extras for line in self.extras_require.get(extra, [])]


def declared_by_setup(folder: Path) -> SetupMetadata | None:
    script, config = folder / "setup.py", folder / "setup.cfg"
    if not (script.is_file() or config.is_file()):
        return None
    declared = SetupMetadata(script if script.is_file() else config)
    if config.is_file():
        _read_config(declared, read_text(config, str(config)))
    if script.is_file():
        _read_script(declared, read_text(script, str(script)))
    return declared


def compiles(folder: Path) -> bool:
    script = folder / "setup.py"
    return script.is_file() and "ext_modules" in read_text(script, str(script))


def _read_config(declared: SetupMetadata, text: str) -> None:
    parser = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        parser.read_string(text)
    declared.name = parser.get("metadata", "name", fallback="")
    declared.version = parser.get("metadata", "version", fallback="")
    requires = parser.get("options", "install_requires", fallback="")
    declared.python_requires = parser.get("options", "python_requires", fallback="")
    declared.setup_requires = _lines(parser.get("options", "setup_requires", fallback="").replace(";", "\n"))
    if requires.strip().startswith("file:"):
        _follow(declared, requires.partition(":")[2].replace(",", " ").split())
    elif requires:
        declared.file, declared.install_requires = declared.file.with_name("setup.cfg"), _lines(requires)
    if parser.has_section("options.extras_require"):
        declared.extras_require = {_extra(name): _lines(text) for name, text in parser.items("options.extras_require")}


def _read_script(declared: SetupMetadata, text: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, RecursionError):
        declared.complete = False
        return
    script = _Script(tree)
    given = script.arguments
    declared.name = str(script.value(given.get("name")) or declared.name)
    declared.version = str(script.value(given.get("version")) or declared.version)
    declared.python_requires = str(script.value(given.get("python_requires")) or declared.python_requires)
    declared.setup_requires += _lines(script.value(given.get("setup_requires")) or [])
    extras = script.resolve(given.get("extras_require"))
    for key, node in zip(extras.keys, extras.values, strict=True) if isinstance(extras, ast.Dict) else ():
        if (lines := script.value(node)) is not None:
            declared.extras_require[_extra(script.value(key))] = _lines(lines)
    requires = given.get("install_requires")
    literal = script.value(requires)
    if literal is not None:
        declared.install_requires = _lines(literal) + script.appended(requires)
        declared.indirect = declared.requires(declared.extras_require) if script.gathers else script.appended(requires)
    if (requires and (literal is None or script.changes(requires))) or (not requires and None in given):
        # The commonest computation by far is reading a requirements file.
        texts = script.texts_behind(requires) if requires else []
        named = [each for each in texts if _is_listing(declared.file.parent, each)]
        named += [f"{a}/{b}" for a, b in pairwise(texts) if _is_listing(declared.file.parent, f"{a}/{b}")]
        _follow(declared, named[:1] or re.findall(r"requirements\.txt", text)[:1])
        declared.install_requires += [] if literal is not None else _lines(script.added_literals(requires))


def _is_listing(folder: Path, name: str) -> bool:
    return not re.search(r"(?i)readme|version|\.(py|md|rst)$", name) and os.path.isfile(folder / name)  # noqa: PTH113


def _follow(declared: SetupMetadata, names: list[str]) -> None:
    paths = [path for name in names if (path := declared.file.parent / name).is_file()]
    declared.complete = bool(paths)
    seen: set[Path] = set()
    declared.install_requires += [line for path in paths for line in _listed(path, seen)]
    declared.read_files += sorted(seen)


class _Script:
    """The values in a setup.py that are written out: literals, names that stand for them, and their sums."""

    def __init__(self, tree: ast.Module) -> None:
        nodes = list(ast.walk(tree))
        assigned = [(ast.unparse(n.targets[0]), n.value) for n in nodes if isinstance(n, ast.Assign)]
        calls = [n for n in nodes if isinstance(n, ast.Call)]
        self.arguments = {k.arg: k.value for n in calls if _callee(n)[-1] == "setup" for k in n.keywords}
        self._variables = dict(reversed(assigned))
        gathered = self._keywords(self.resolve(self.arguments.get(None)))  # as in setup(**options)
        self.gathers = "install_requires" in gathered
        if gathered:
            self.arguments = {name: node for name, node in self.arguments.items() if name} | gathered
        self._statements = tree.body
        self._sources: dict[str, ast.AST] = {n.name: n for n in nodes if isinstance(n, ast.FunctionDef)}
        # A variable that is set under `with open(...)` comes from that file.
        for block in (n for n in nodes if isinstance(n, ast.With)):
            self._sources |= {ast.unparse(n.targets[0]): block for n in ast.walk(block) if isinstance(n, ast.Assign)}
        self._sources = self._variables | self._sources
        self._changed = {name for name, count in Counter(name for name, _ in assigned).items() if count > 1}
        self._changed |= {ast.unparse(n.target) for n in nodes if isinstance(n, ast.AugAssign)}
        self._changed |= {_callee(n)[0] for n in calls if _callee(n)[-1] in ("append", "extend", "insert", "remove")}

    def _keywords(self, node: ast.expr | None) -> dict[str | None, ast.expr]:
        if isinstance(node, ast.Call) and _callee(node) == ["dict"]:
            return {keyword.arg: keyword.value for keyword in node.keywords}
        pairs = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
        return {self.value(key): value for key, value in pairs}

    def appended(self, node: ast.expr | None) -> list[str]:
        """Return what the script always goes on to add to a list, by += or by a method."""
        name, added = ast.unparse(node) if node else "", []
        for statement in self._statements:
            call = statement.value if isinstance(statement, ast.Expr) else None
            if isinstance(statement, ast.AugAssign) and ast.unparse(statement.target) == name:
                added += _lines(self.value(statement.value) or [])
            elif isinstance(call, ast.Call) and _callee(call) in ([name, "append"], [name, "extend"]) and call.args:
                added += _lines(self.value(call.args[0]) or [])
        return added

    def resolve(self, node: ast.expr | None) -> ast.expr | None:
        return self._variables.get(node.id) if isinstance(node, ast.Name) else node

    def value(self, node: ast.expr | None, depth: int = 8) -> Any:
        """Return a value as it is first assigned, or None if it is computed."""
        node = self.resolve(node)
        try:
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and depth:
                return self.value(node.left, depth - 1) + self.value(node.right, depth - 1)
            return node and ast.literal_eval(node)
        except (ValueError, TypeError):
            return None

    def texts_behind(self, node: ast.AST, depth: int = 3) -> list[str]:
        """Return the strings in an expression, and then those in the variables and functions that it uses."""
        parts = sorted(
            (n for n in ast.walk(node) if isinstance(n, ast.Constant | ast.Name)),
            key=lambda n: (n.lineno, n.col_offset),
        )
        texts = [n.value for n in parts if isinstance(n, ast.Constant) and isinstance(n.value, str)]
        used = dict.fromkeys(n.id for n in parts if isinstance(n, ast.Name) and n.id in self._sources and depth)
        return texts + [text for name in used for text in self.texts_behind(self._sources[name], depth - 1)]

    def added_literals(self, node: ast.expr | None) -> list[str]:
        """Return the terms of a sum that are written out, where others are computed."""
        node = self.resolve(node)
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)):
            return []
        return [
            each for term in (node.left, node.right) if isinstance(found := self.value(term), list) for each in found
        ]

    def changes(self, node: ast.expr) -> bool:
        """Return whether the script goes on to change a variable that this is made of."""
        parts = (part for each in (node, self.resolve(node) or node) for part in ast.walk(each))
        return any(isinstance(part, ast.Name) and part.id in self._changed for part in parts)


def _callee(call: ast.Call) -> list[str]:
    return ast.unparse(call.func).split(".")


def _extra(name: object) -> str:
    """An old setup.py may add a marker to the name, as in `test:python_version<"3.9"`."""
    extra, colon, marker = str(name).partition(":")
    return canonicalize_name(extra) + colon + marker


def _listed(path: Path, seen: set[Path]) -> list[str]:
    """Return a requirements file's packages, with those of the files that it includes."""
    if path.resolve() in seen or not path.is_file():
        return []
    seen.add(path.resolve())
    text = read_text(path, str(path))
    included = re.findall(r"^-r *(\S+)", text, re.MULTILINE)
    return _lines(text) + [line for name in included for line in _listed(path.parent / name, seen)]


def _lines(value: object) -> list[str]:
    entries = value if isinstance(value, list | tuple) else str(value).splitlines()
    cleaned = (re.sub(r"(^|\s)#.*", "", str(entry)).strip() for entry in entries)
    return [line for line in cleaned if re.match(r"\w", line)]
