"""Reading a setup.py without running it."""

import ast
import re
import warnings
from collections import Counter
from typing import Any

_ADDING = ("append", "extend")


def parse_script(text: str) -> "SetupScript | None":
    """Return None for a script that is not Python 3."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return SetupScript(ast.parse(text))
    except (SyntaxError, RecursionError):
        return None


class SetupScript:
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
        self._additions = [(ast.unparse(n.target), n.value) for n in nodes if isinstance(n, ast.AugAssign)] + assigned
        self._additions += [(_callee(n)[0], n.args[0]) for n in calls if _callee(n)[-1] in _ADDING and n.args]
        self._changed = {name for name, count in Counter(name for name, _ in assigned).items() if count > 1}
        self._changed |= {ast.unparse(n.target) for n in nodes if isinstance(n, ast.AugAssign)}
        self._changed |= {_callee(n)[0] for n in calls if _callee(n)[-1] in ("append", "extend", "insert", "remove")}

    def _keywords(self, node: ast.expr | None) -> dict[str | None, ast.expr]:
        if isinstance(node, ast.Call) and _callee(node) == ["dict"]:
            return {keyword.arg: keyword.value for keyword in node.keywords}
        pairs = zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ()
        return {self.value(key): value for key, value in pairs}

    def argument(self, name: str) -> Any:
        """Return the value of one of setup()'s arguments, which may be written with dict()."""
        node = self.resolve(self.arguments.get(name))
        keywords = self._keywords(node)
        return {key: self.value(each) for key, each in keywords.items()} if keywords else self.value(node)

    def appended(self, node: ast.expr | None) -> list[str]:
        """Return what the script always goes on to add to a list, by += or by a method."""
        name, added = ast.unparse(node) if node else "", []
        for statement in self._statements:
            call = statement.value if isinstance(statement, ast.Expr) else None
            if isinstance(statement, ast.AugAssign) and ast.unparse(statement.target) == name:
                added += listed_lines(self.value(statement.value) or [])
            elif isinstance(call, ast.Call) and _callee(call) in ([name, "append"], [name, "extend"]) and call.args:
                added += listed_lines(self.value(call.args[0]) or [])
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

    def adds_computed(self, node: ast.expr) -> bool:
        """Return whether the script puts anything that is not written out into a variable."""
        return any(name == ast.unparse(node) and self.value(added) is None for name, added in self._additions)

    def changes(self, node: ast.expr) -> bool:
        """Return whether the script goes on to change a variable that this is made of."""
        parts = (part for each in (node, self.resolve(node) or node) for part in ast.walk(each))
        return any(isinstance(part, ast.Name) and part.id in self._changed for part in parts)


def _callee(call: ast.Call) -> list[str]:
    return ast.unparse(call.func).split(".")


def listed_lines(value: object) -> list[str]:
    """Return the entries of a list or the lines of a text, without comments and options."""
    entries = value if isinstance(value, list | tuple) else str(value).splitlines()
    cleaned = (re.sub(r"(^|\s)#.*", "", str(entry)).strip() for entry in entries)
    return [line for line in cleaned if re.match(r"\w", line)]
