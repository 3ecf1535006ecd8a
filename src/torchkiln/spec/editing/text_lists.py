"""The lists of requirements.txt, environment.yml, setup.cfg and setup.py, edited by their places in the text."""

import ast
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import yaml

from torchkiln.spec.editing.listing import Listing
from torchkiln.spec.readers.setup_script import parse_script

Span = tuple[int, int]


@dataclass(kw_only=True)
class _TextList(Listing):
    text: str
    spans: Sequence[Span]
    end: int
    """A new entry goes here."""
    template: str
    """It is put in place of the {} in this."""
    quote: Callable[[str], str] = str
    whole: Span | None = None
    """This goes too when the last entry does."""

    def append(self, entry: str) -> str:
        return self._splice((self.end, self.end), self.template.replace("{}", self.quote(entry)))

    def replace(self, index: int, entry: str) -> str:
        return self._splice(self.spans[index], self.quote(entry))

    def remove(self, index: int) -> str:
        start, end = self.whole if self.whole and len(self.spans) == 1 else self.spans[index]
        first, last = self.text.rfind("\n", 0, start) + 1, _line_end(self.text, end)
        if re.fullmatch(r"\s*(-\s+)?", self.text[first:start]) and re.fullmatch(r"\s*,?\s*(#.*)?", self.text[end:last]):
            # A last line with no line end gives up the one before it.
            return self._splice((first, last + 1) if last < len(self.text) else (max(first - 1, 0), last), "")
        if after := re.match(r" *, *", self.text[end:]):
            return self._splice((start, end + after.end()), "")
        return self._splice((len(re.sub(r", *\Z", "", self.text[:start])), end), "")

    def _splice(self, span: Span, new: str) -> str:
        return self.text[: span[0]] + new + self.text[span[1] :]


def in_requirements(text: str) -> Iterator[Listing]:
    # An entry goes on past a backslash, and ends at a comment.
    found = list(re.finditer(r"(?m)^[^\S\n]*((?:-e +|(?![#-]))\S(?:\\[ \t]*\n|.)*?)(?=[^\S\n]+#|[^\S\n]*$)", text))
    entries = [re.sub(r"(?s)^-e +|\s+--.*", "", re.sub(r"\\\s*\n", " ", each[1])) for each in found]
    template = "\n{}" if text and not text.endswith("\n") else "{}\n"
    yield _TextList(
        text=text, entries=entries, spans=[each.span(1) for each in found], end=len(text), template=template
    )


def in_setup_cfg(text: str) -> Iterator[Listing]:
    block = re.search(r"(?m)^install_requires *[=:](?! *file:)(.*(?:\n+[ \t]+\S.*)*)", text)
    if block:
        found = list(re.compile(r"(?m)(?:^|(?<=[=:]))[ \t]*(\w.*?)(?=[ \t]+#|[ \t]*$)").finditer(text, *block.span(1)))
        indent = next(iter(re.findall(r"\n([ \t]+)", block[1])), "    ")
        entries, spans = [each[1] for each in found], [each.span(1) for each in found]
        yield _TextList(
            text=text, entries=entries, spans=spans, end=block.end(), template=f"\n{indent}{{}}", needs_names=True
        )


def in_setup_py(text: str) -> Iterator[Listing]:
    script, lines = parse_script(text), text.split("\n")
    node = script.resolve(script.arguments.get("install_requires")) if script else None

    def span(each: ast.expr) -> Span:
        places = (each.lineno, each.col_offset), (each.end_lineno or 0, each.end_col_offset)
        # Python counts columns in bytes.
        start, end = (
            sum(len(a) + 1 for a in lines[: n - 1]) + len(lines[n - 1].encode()[:c].decode()) for n, c in places
        )
        return start, end

    if isinstance(node, ast.List) and all(isinstance(each, ast.Constant) for each in node.elts):
        spans = list(map(span, node.elts))
        quote = repr if spans and text[spans[-1][0]] == "'" else json.dumps
        entries = [str(ast.literal_eval(each)) for each in node.elts]
        end, template = _in_brackets(text, spans, span(node)[1] - 1)
        yield _TextList(
            text=text, entries=entries, spans=spans, end=end, template=template, quote=quote, needs_names=True
        )


def in_environment_yml(text: str) -> Iterator[Listing]:
    top = next(yaml.compose_all(text, yaml.BaseLoader), None)
    sections = {str(key.value).lower(): value for key, value in top.value} if isinstance(top, yaml.MappingNode) else {}
    if not isinstance(conda := sections.get("dependencies"), yaml.SequenceNode):
        return
    main = _yaml_list(text, conda, is_conda=True)
    yield main
    pairs = [pair for each in conda.value if isinstance(each, yaml.MappingNode) for pair in each.value]
    pips = [(key, value) for key, value in pairs if key.value == "pip" and isinstance(value, yaml.SequenceNode)]
    for key, node in pips:
        listing = _yaml_list(text, node)
        if listing.spans and not (node.flow_style or conda.flow_style):
            listing.whole = key.start_mark.index, listing.spans[-1][1]
        yield listing
    if not pips:
        last = _line_end(text, _last_scalar(conda).end_mark.index)
        end, section = (
            (main.end, "{pip: [{}]}") if conda.flow_style else (last, f"pip:{main.template.replace('-', '    -')}")
        )
        template = main.template.replace("{}", section)
        yield _TextList(text=text, entries=[], spans=[], end=end, template=template, quote=main.quote)


def _yaml_list(text: str, node: yaml.SequenceNode, *, is_conda: bool = False) -> _TextList:
    scalars = [each for each in node.value if isinstance(each, yaml.ScalarNode) and each.value]
    spans = [(each.start_mark.index, each.end_mark.index) for each in scalars]
    if node.flow_style:
        every = [(each.start_mark.index, each.end_mark.index) for each in node.value]
        end, template = _in_brackets(text, every, node.end_mark.index - 1)
    else:
        end = _line_end(text, spans[-1][1] if spans else _last_scalar(node).end_mark.index)
        template = f"\n{' ' * node.start_mark.column}- {{}}"

    def quote(entry: str) -> str:
        is_plain = re.fullmatch(r"\w[\w.=<>!~*+-]*" if node.flow_style else r"[\w.](?!.*(: | #|:$)).*", entry)
        return entry if is_plain else json.dumps(entry)

    entries = [re.sub(r"^-e +", "", each.value) for each in scalars]
    return _TextList(
        text=text, entries=entries, spans=spans, end=end, template=template, quote=quote, is_conda=is_conda
    )


def _last_scalar(node: yaml.Node) -> yaml.Node:
    """Return a node's last scalar. A block's own end lies past the comments and blank lines that follow it."""
    if isinstance(node, yaml.ScalarNode) or getattr(node, "flow_style", False):
        return node
    return _last_scalar(node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1])


def _in_brackets(text: str, spans: Sequence[Span], closing: int) -> tuple[int, str]:
    """Return where and how a new entry goes into a list between brackets."""
    if not spans:
        return closing, "{}"
    start, end = spans[-1]
    indent = text[text.rfind("\n", 0, start) + 1 : start]
    if indent.strip():
        return end, ", {}"
    if re.match(r" *, *(#.*)?\n", text[end:]):
        return _line_end(text, end), f"\n{indent}{{}},"
    return end, f",\n{indent}{{}}"


def _line_end(text: str, position: int) -> int:
    return f"{text}\n".index("\n", position)
