"""The build context and its .dockerignore."""

import os
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from torchkiln.dockerfile.quoting import has_wildcard, quote
from torchkiln.system.files import fingerprint, sha256_file
from torchkiln.system.text import read_text

_TOKEN = re.compile(r"\*\*/?|\[\^?[^\]\\\[]+\]|\\.|.")


@dataclass(frozen=True)
class Rule:
    regex: str
    """This matches ./PATH and all below it, for both Python and GNU find."""
    ignores: bool


@dataclass(frozen=True)
class Context:
    folder: Path
    rules: tuple[Rule, ...] = ()

    def ignores(self, path: str) -> bool:
        return next((rule.ignores for rule in reversed(self.rules) if re.fullmatch(rule.regex, f"./{path}")), False)

    def matches(self, source: str) -> list[Path]:
        """Return what a source of COPY names, which may be a pattern."""
        if not has_wildcard(source):
            return [self.folder / source] if self.has(source) else []
        # pathlib takes ** only as a whole part.
        pattern = re.sub(r"(?<=[^/])\*{2,}|\*{2,}(?=[^/])", "*", source).replace("[^", "[!")
        with suppress(OSError, ValueError):
            return [path for path in self.folder.glob(pattern) if self.has(str(path.relative_to(self.folder)))]
        return []

    def has(self, path: str) -> bool:
        exceptions = not all(rule.ignores for rule in self.rules)
        folder = os.path.isdir(self.folder / path)  # noqa: PTH112 (Path raises on a name that is too long)
        visible = path == "." or not self.ignores(path) or (folder and exceptions)
        return os.path.lexists(self.folder / path) and visible

    def find_expression(self) -> str:
        """Return find's test for an ignored path, in which the last matching rule decides."""
        expression = "-false"
        for ignores, run in groupby(self.rules, lambda rule: rule.ignores):
            regex = quote("|".join(rule.regex for rule in run))
            expression = f"\\( {expression} {'-o' if ignores else '!'} -regex {regex} \\)"
        # An ignored folder need not be walked, unless an exception may lie in it.
        return expression + (" -prune" if self.rules and all(rule.ignores for rule in self.rules) else "")

    def digest(self, sources: Iterable[str]) -> str:
        """Return a hash of the files that these COPY sources bring into a build."""
        found = [path for source in sources for path in self.matches(source)]
        files = {file for path in found for file in (path, *path.rglob("*")) if file.is_file()}
        named = {str(file.relative_to(self.folder)): file for file in files}
        return fingerprint({n: [sha256_file(f), f.stat().st_mode] for n, f in named.items() if not self.ignores(n)})


def read_context(folder: Path, dockerfile: Path, also_ignored: Iterable[str] = ()) -> Context:
    files = [path for path in (Path(f"{dockerfile}.dockerignore"), folder / ".dockerignore") if path.is_file()]
    lines = read_text(files[0], str(files[0])).split("\n") if files else []
    return Context(folder, parse_rules([*lines, *also_ignored]))


def parse_rules(lines: Iterable[str]) -> tuple[Rule, ...]:
    rules = []
    for line in lines:
        pattern = posixpath.normpath(line.strip().removeprefix("!").strip() or ".").lstrip("/")
        if not line.startswith("#") and pattern not in ("", "."):
            rules.append(Rule(rf"\./{as_regex(pattern)}(/.*)?", not line.strip().startswith("!")))
    return tuple(rules)


def as_regex(pattern: str) -> str:
    return "".join(map(_translate, _TOKEN.findall(pattern)))


def _translate(token: str) -> str:
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    if token in wildcards or (len(token) > 2 and all(a <= b for a, b in re.findall("(.)-([^]])", token))):
        return wildcards.get(token, token)
    return re.sub(r"[][.^$*+?(){}|\\]", r"\\\g<0>", token[1:] if token.startswith("\\") else token)
