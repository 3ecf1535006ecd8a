"""What setup.py and setup.cfg declare, found without running them."""

import ast
import configparser
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.spec.readers.setup_script import listed_lines, parse_script
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, line_of, read_text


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
    listings: dict[Path, list[str]] = field(default_factory=dict)
    """These of them are named directly. Each has the requirements that it gave."""
    indirect: list[str] = field(default_factory=list)
    """These are among the requirements, but were appended to the list or came through setup(**options)."""
    complete: bool = True
    """This is false if the dependencies are computed in a way that cannot be followed."""
    is_computed: bool = False
    """This says whether the unread part is more than lines that are added under a condition."""

    def requires(self, extras: Iterable[str]) -> list[str]:
        return self.install_requires + [line for extra in extras for line in self.extras_require.get(extra, [])]


def declared_by_setup(folder: Path) -> SetupMetadata | None:
    script, config = folder / "setup.py", folder / "setup.cfg"
    if not (script.is_file() or config.is_file()):
        return None
    declared = SetupMetadata(script if script.is_file() else config)
    if config.is_file():
        _read_config(declared, parse_config(config))
    if script.is_file():
        _read_script(declared, read_text(script, str(script)))
    return declared


def compiles(folder: Path) -> bool:
    script = folder / "setup.py"
    return script.is_file() and "ext_modules" in read_text(script, str(script))


def parse_config(path: Path) -> configparser.RawConfigParser:
    """Return a setup.cfg, which is empty if there is no such file. A requirement that is not indented is refused."""
    parser, label = configparser.RawConfigParser(strict=False), os.path.relpath(path)
    parser.optionxform = str  # type: ignore[assignment,method-assign]
    text, hint = read_text(path, label) if path.is_file() else "", "indent each line of a list"
    try:
        parser.read_string(text)
    except configparser.Error as error:
        line = getattr(error, "lineno", 0) or getattr(error, "errors", [(0, "")])[0][0]
        raise InputError(f"this line is neither a setting nor a section ({Origin(label, line)})", hint) from error
    for section in filter(parser.has_section, ("metadata", "options", "options.extras_require")):
        for key, value in parser.items(section):
            # `einops>=0.7` and `einops==0.7` would pass for settings.
            if section != "metadata" and (re.search(r"[<>!~]", key) or re.match(r"=\s*\d", value)):
                origin = Origin(label, line_of(text, rf"^{re.escape(key)}"))
                raise InputError(f"this requirement is outside its list ({origin})", hint)
            parser.set(section, key if "." in section else key.lower().replace("-", "_"), value)
    return parser


def _read_config(declared: SetupMetadata, parser: configparser.RawConfigParser) -> None:
    declared.name = parser.get("metadata", "name", fallback="")
    declared.version = parser.get("metadata", "version", fallback="")
    requires = parser.get("options", "install_requires", fallback="")
    declared.python_requires = parser.get("options", "python_requires", fallback="")
    declared.setup_requires = listed_lines(parser.get("options", "setup_requires", fallback="").replace(";", "\n"))
    if requires.strip().startswith("file:"):
        _follow(declared, requires.partition(":")[2].replace(",", " ").split())
        declared.is_computed = not declared.complete
    elif requires:
        declared.file, declared.install_requires = declared.file.with_name("setup.cfg"), listed_lines(requires)
    if parser.has_section("options.extras_require"):
        declared.extras_require = {
            _extra(name): listed_lines(text) for name, text in parser.items("options.extras_require")
        }


def _read_script(declared: SetupMetadata, text: str) -> None:
    if not (script := parse_script(text)):
        declared.complete, declared.is_computed = False, "install_requires" in text
        return
    given = script.arguments
    declared.name = str(script.value(given.get("name")) or declared.name)
    declared.version = str(script.value(given.get("version")) or declared.version)
    declared.python_requires = str(script.value(given.get("python_requires")) or declared.python_requires)
    declared.setup_requires += listed_lines(script.value(given.get("setup_requires")) or [])
    extras = script.resolve(given.get("extras_require"))
    for key, node in zip(extras.keys, extras.values, strict=True) if isinstance(extras, ast.Dict) else ():
        if (lines := script.value(node)) is not None:
            declared.extras_require[_extra(script.value(key))] = listed_lines(lines)
    requires = given.get("install_requires")
    literal = script.value(requires)
    if literal is not None:
        declared.install_requires = listed_lines(literal) + script.appended(requires)
        declared.indirect = declared.requires(declared.extras_require) if script.gathers else script.appended(requires)
    if (requires and (literal is None or script.changes(requires))) or (not requires and None in given):
        # The commonest computation by far is reading a requirements file.
        texts = script.texts_behind(requires) if requires else []
        named = [each for each in texts if _is_listing(declared.file.parent, each)]
        named += [f"{a}/{b}" for a, b in pairwise(texts) if _is_listing(declared.file.parent, f"{a}/{b}")]
        _follow(declared, named[:1] or re.findall(r"requirements\.txt", text)[:1])
        declared.install_requires += [] if literal is not None else listed_lines(script.added_literals(requires))
        is_written_out = requires and literal is not None and not script.adds_computed(requires)
        declared.is_computed = not (declared.complete or is_written_out) and "install_requires" in text


def _is_listing(folder: Path, name: str) -> bool:
    return not re.search(r"(?i)readme|version|\.(py|md|rst)$", name) and os.path.isfile(folder / name)  # noqa: PTH113


def _follow(declared: SetupMetadata, names: list[str]) -> None:
    paths = [path for name in names if (path := declared.file.parent / name).is_file()]
    declared.complete = bool(paths)
    seen: set[Path] = set()
    declared.listings = {path: _listed(path, seen) for path in paths}
    declared.install_requires += [line for lines in declared.listings.values() for line in lines]
    declared.read_files += sorted(seen)


def _extra(name: object) -> str:
    """Return an extra's name. An old setup.py may add a marker to it, as in `test:python_version<"3.9"`."""
    extra, colon, marker = str(name).partition(":")
    return canonicalize_name(extra) + colon + marker


def _listed(path: Path, seen: set[Path]) -> list[str]:
    """Return a requirements file's packages, with those of the files that it includes."""
    if path.resolve() in seen or not path.is_file():
        return []
    seen.add(path.resolve())
    text = read_text(path, str(path))
    included = re.findall(r"^-r *(\S+)", text, re.MULTILINE)
    return listed_lines(text) + [line for name in included for line in _listed(path.parent / name, seen)]
