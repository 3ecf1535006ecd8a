"""TOML files of other tools, which must not be taken for a pyproject.toml or for a list of requirements."""

from torchkiln.errors import InputError
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.text import line_of

# Each pattern matches a line that only that kind of file has.
_KINDS = {
    "a pixi manifest": r"\[(workspace|(pypi-)?dependencies|(feature|target)\.[^]]+)\]",
    "a Pipfile": r"\[(dev-)?packages\]",
    "another tool's lock": r"\[\[packages?\]\]",
}


def _kind(source: Source) -> tuple[str, int] | None:
    lines = ((kind, line_of(source.text, rf"^[ \t]*{pattern}")) for kind, pattern in _KINDS.items())
    return next((found for found in lines if found[1]), None)


def recognizes(source: Source) -> bool:
    return source.path.name == "pixi.toml" or (source.path.name != "pyproject.toml" and bool(_kind(source)))


def read(context: ReadContext, source: Source) -> None:
    kind, line = _kind(source) or ("a pixi manifest", 0)
    message = f"{source.label} is {kind}, which torchkiln does not read ({source.at(line)})"
    raise InputError(message, "export its packages as an environment.yml or a requirements.txt, and name that file")
