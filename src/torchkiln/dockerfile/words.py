"""Docker's quoting and variable expansion.

A variable of the base image may be unknown until the build, so a value is a mix of text and of
expansions that are left to the shell.
"""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from torchkiln.dockerfile.quoting import double_quote, quote

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*|[0-9]+|[@*#?$!-]")
_OPERATOR = re.compile(r":?[-+?]|##?|%%?|//?")
_DEEPEST = 30


class ExpansionError(ValueError):
    pass


@dataclass(frozen=True)
class DeferredExpansion:
    """An expansion that the shell does, and its result if that is known already."""

    name: str
    text: str | None
    modifier: str = ""
    unset: bool = False
    """It is then taken to be unset wherever its value is needed before the build."""


@dataclass(frozen=True)
class Value:
    parts: tuple[str | DeferredExpansion, ...] = ()

    def __add__(self, other: "Value") -> "Value":
        return Value(self.parts + other.parts)

    @property
    def late(self) -> list[DeferredExpansion]:
        return [part for part in self.parts if isinstance(part, DeferredExpansion)]

    @property
    def text(self) -> str | None:
        texts = [part if isinstance(part, str) else part.text for part in self.parts]
        return None if None in texts else "".join(filter(None, texts))

    def shell(self, quoted: Callable[[str], str] = quote) -> str:
        words = []
        for is_text, run in groupby(filter(None, self.parts), lambda part: isinstance(part, str)):
            parts = list(run)
            if is_text:
                words.append(quoted("".join(map(str, parts))))
            words += [f'"${{{part.name}{part.modifier}}}"' for part in parts if isinstance(part, DeferredExpansion)]
        return "".join(words) or quoted("")


def literal(text: str) -> Value:
    return Value((text,))


Lookup = Callable[[str], Value | None]


def expand(word: str, lookup: Lookup, escape: str, *, quotes: bool = True) -> Value:
    """Return a word's value. In a here-document, `quotes` are plain characters."""
    return _Lexer(word, lookup, escape, quotes).until("")


class _Lexer:
    def __init__(self, text: str, lookup: Lookup, escape: str, quotes: bool) -> None:
        self.text, self.lookup, self.escape, self.quotes = text, lookup, escape, quotes
        self.position = self.depth = 0

    def take(self) -> str:
        self.position += 1
        return self.text[self.position - 1 : self.position]

    def match(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self.text, self.position)
        self.position = found.end() if found else self.position
        return found[0] if found else ""

    def until(self, stop: str) -> Value:
        parts: list[str | DeferredExpansion] = []
        # Inside double quotes or a here-document, the escape works on only a few characters.
        escapable = ('"', "$", self.escape) if stop == '"' else None if self.quotes else ("$", self.escape)
        while (character := self.take()) != stop:
            if not character:
                raise ExpansionError(f"a closing {stop} is missing")
            if character == "$":
                parts += self.variable().parts
            elif character == self.escape and (not escapable or self.text.startswith(escapable, self.position)):
                parts.append(self.take())
            elif character == '"' and self.quotes:
                parts += self.until('"').parts
            elif character == "'" and self.quotes and stop != '"':
                parts.append(self.match(re.compile(r"[^']*")))
                if not self.take():
                    raise ExpansionError("a closing ' is missing")
            else:
                parts.append(character)
        return Value(tuple(parts))

    def variable(self) -> Value:
        if not self.text.startswith("{", self.position):
            name = self.match(_NAME)
            return (self.lookup(name) or Value()) if name else literal("$")
        self.take()
        name, operator = self.match(_NAME), self.match(_OPERATOR)
        self.depth += 1
        if not name or not (operator or self.text.startswith("}", self.position)) or self.depth > _DEEPEST:
            raise ExpansionError(f"${{{name}... is not a substitution that Docker knows")
        argument, value = self.until("}"), self.lookup(name)
        self.depth -= 1
        return _apply(name, value, operator, argument) if operator else value or Value()


def _apply(name: str, value: Value | None, operator: str, argument: Value) -> Value:
    text = value.text if value else ""
    if text is None:
        assert value
        pattern = operator[0] in "#%" and re.fullmatch(r"[\w.*?:/-]*", argument.text or "$")
        if operator[-1] not in "-+?" and not pattern:
            raise ExpansionError(f"${{{name}{operator}...}} needs the value that the base image gives {name}")
        written = pattern[0] if pattern else argument.shell(double_quote)
        return Value((DeferredExpansion(value.late[0].name, None, operator + written),))
    missing = value is None or any(part.unset for part in value.late) or (operator.startswith(":") and not text)
    if operator[-1] == "?" and missing:
        raise ExpansionError(f"{name} must be set: {argument.text or 'give it with --build-arg'}")
    if operator[-1] in "-?":
        return argument if missing or not value else value
    if operator[-1] == "+":
        return Value() if missing else argument
    return literal(_edit(text, operator, argument.text or ""))


def _edit(text: str, operator: str, pattern: str) -> str:
    """Apply ${X#pattern}, ${X%pattern} or ${X/pattern/new}."""
    if operator[0] == "/":
        pattern, _, new = pattern.partition("/")
        regex = "".join({"*": ".*", "?": "."}.get(character, re.escape(character)) for character in pattern)
        return re.sub(regex, lambda _: new, text, count=int(operator == "/")) if regex else text
    pattern = pattern.replace("[", "[[]")
    for length in sorted(range(len(text) + 1), reverse=len(operator) == 2):
        cut = length if operator[0] == "#" else len(text) - length
        removed, kept = (text[:cut], text[cut:]) if operator[0] == "#" else (text[cut:], text[:cut])
        if fnmatch.fnmatchcase(removed, pattern):
            return kept
    return text
