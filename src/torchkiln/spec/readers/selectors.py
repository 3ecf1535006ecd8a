"""conda's selectors, such as `# [not (win or osx)]`, which keep a line for some platforms only."""

import ast
import re

from torchkiln.catalog.platforms import Platform

_WORD = re.compile(
    r"(linux|unix|osx|win|emscripten|wasi)?_?(32|64|x86(_64)?|arm(64|v\dl)?|aarch64|ppc64(le)?|s390x|wasm32)?"
)
_COMMENT = re.compile(r"\s#\s*\[([^][]+)\]|\s#.*\s\[([^][]+)\]\s*$")
_LONGEST = 200


def selector_in(line: str) -> str:
    found = _COMMENT.search(line)
    return (found[1] or found[2]).strip() if found else ""


def selects(expression: str, platform: Platform) -> bool | None:
    """Return whether the selector holds for the platform, or None if it is not understood."""
    names = ("linux", "unix", f"linux{platform.machine}", *platform.selectors)
    true = {name.replace("_", "") for name in names}

    def value(node: ast.expr) -> bool:
        match node:
            case ast.Name(id=word) if _WORD.fullmatch(word):
                return word.replace("_", "") in true
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return not value(operand)
            case ast.BoolOp(op=operator, values=operands):
                return (all if isinstance(operator, ast.And) else any)(list(map(value, operands)))
        raise ValueError(expression)

    try:
        return (
            None
            if len(expression) > _LONGEST
            else value(ast.parse(expression.lower().replace("-", "_"), mode="eval").body)
        )
    except (SyntaxError, ValueError):
        return None
