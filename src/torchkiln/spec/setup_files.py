"""What setup.py and setup.cfg declare, found without running them."""

import ast
import configparser
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchkiln.text import read_text


@dataclass
class Declared:
    file: Path
    name: str = ""
    version: str = ""
    install_requires: list[str] = field(default_factory=list)
    extras_require: dict[str, list[str]] = field(default_factory=dict)
    complete: bool = True
    """False if the dependencies are computed in a way that cannot be followed."""

    def requires(self, extras: Iterable[str]) -> list[str]:
        return self.install_requires + [line for extra in extras for line in self.extras_require.get(extra, [])]


def declared_by_setup(folder: Path) -> Declared | None:
    script, config = folder / "setup.py", folder / "setup.cfg"
    if not (script.is_file() or config.is_file()):
        return None
    declared = Declared(script if script.is_file() else config)
    if config.is_file():
        _read_config(declared, read_text(config, str(config)))
    if script.is_file():
        _read_script(declared, read_text(script, str(script)))
    return declared


def _read_config(declared: Declared, text: str) -> None:
    parser = configparser.RawConfigParser(strict=False)
    with suppress(configparser.Error):
        parser.read_string(text)
    declared.name = parser.get("metadata", "name", fallback="")
    declared.version = parser.get("metadata", "version", fallback="")
    requires = parser.get("options", "install_requires", fallback="")
    declared.complete = not requires.strip().startswith("file:")
    declared.install_requires = _lines(requires) if declared.complete else []
    if parser.has_section("options.extras_require"):
        declared.extras_require = {name: _lines(value) for name, value in parser.items("options.extras_require")}


def _read_script(declared: Declared, text: str) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, RecursionError):
        declared.complete = False
        return
    nodes = list(ast.walk(tree))
    variables = {ast.unparse(n.targets[0]): n.value for n in nodes if isinstance(n, ast.Assign)}
    calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).split(".")[-1] == "setup"]
    given = {keyword.arg: _literal(keyword.value, variables) for call in calls for keyword in call.keywords}
    declared.name = str(given.get("name") or declared.name)
    declared.version = str(given.get("version") or declared.version)
    if isinstance(extras := given.get("extras_require"), dict):
        declared.extras_require = {name: _lines(value) for name, value in extras.items()}
    if given.get("install_requires") is not None:
        declared.install_requires = _lines(given["install_requires"])
    elif "install_requires" in given or None in given:
        # The commonest computation by far is reading the requirements file.
        listing = declared.file.with_name("requirements.txt")
        declared.complete = listing.name in text and listing.is_file()
        if declared.complete:
            declared.install_requires = _lines(read_text(listing, str(listing)))


def _literal(node: ast.expr, variables: dict[str, ast.expr]) -> Any:
    try:
        return ast.literal_eval(variables.get(node.id, node) if isinstance(node, ast.Name) else node)
    except (ValueError, TypeError):
        return None


def _lines(value: object) -> list[str]:
    entries = value if isinstance(value, list | tuple) else str(value).splitlines()
    cleaned = (re.sub(r"(^|\s)#.*", "", str(entry)).strip() for entry in entries)
    return [line for line in cleaned if re.match(r"\w", line)]
