"""conda's selectors, such as `# [not win and py<38]`, which keep a line for some platforms or Pythons only."""

import ast
import operator
import re
from collections.abc import Callable

from torchkiln.catalog.platforms import Platform
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin

_PLATFORM = re.compile(
    r"(linux|unix|osx|win|emscripten|wasi)?_?(32|64|x86(_64)?|arm(64|v\dl)?|aarch64|ppc64(le)?|s390x|wasm32)?"
)
_VARIABLE = re.compile(r"py\d*k?|np|python_impl|cuda_compiler\w*|(build|target)_platform")
_COMMENT = re.compile(r"\s#\s*\[([^][]+)\]|\s#.*\s\[([^][]+)\]\s*$")
_COMPARISONS: dict[type[ast.cmpop], Callable[[int, int], bool]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.NotEq: operator.ne,
}
_MINORS = range(6, 20)
_LONGEST = 200


def selector_in(line: str) -> str:
    """Return the selector in a line's comment. Brackets with none of conda's words in them are only a remark."""
    found = _COMMENT.search(line)
    text = (found[1] or found[2]).strip() if found else ""
    words = re.findall(r"[a-z]\w*", text.lower())
    return text if any(_PLATFORM.fullmatch(word) or _VARIABLE.fullmatch(word) for word in words) else ""


def marker_for(selector: str, platform: Platform, origin: Origin) -> str | None:
    """Return the marker for the Pythons on which a selector holds. It is empty for all of them, and None for none."""
    names = ("linux", "unix", f"linux{platform.machine}", *platform.selectors)
    true = {name.replace("_", "") for name in names}

    def holds(node: ast.expr, python: int) -> bool:
        match node:
            case ast.Name(id=word) if _PLATFORM.fullmatch(word):
                return word.replace("_", "") in true
            case ast.Name(id=word) if re.fullmatch(r"py\d+k?", word):
                return word in ("py3k", "py3", f"py{python}")
            case ast.Compare(left=ast.Name(id="py"), ops=[how], comparators=[ast.Constant(value=int(bound))]):
                return _COMPARISONS[type(how)](python, bound)
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return not holds(operand, python)
            case ast.BoolOp(op=joint, values=operands):
                return (all if isinstance(joint, ast.And) else any)([holds(each, python) for each in operands])
        raise ValueError(selector)

    try:
        tree = ast.parse(selector.lower().replace("-", "_") if len(selector) <= _LONGEST else "", mode="eval").body
        minors = [minor for minor in _MINORS if holds(tree, int(f"3{minor}"))]
    except (SyntaxError, ValueError, KeyError) as error:
        hint = "remove it, or select only by platform and Python, as in [linux and py>=310]"
        raise InputError(f"the selector [{selector[:_LONGEST]}] cannot be evaluated ({origin})", hint) from error
    marker = " or ".join(f'python_version == "3.{minor}"' for minor in minors)
    return "" if minors == list(_MINORS) else marker or None
