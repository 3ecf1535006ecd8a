"""YAML as nodes: they know their line, and every scalar stays text, so that 3.10 is not 3.1."""

import yaml

from torchkiln.spec.readers.context import Source
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin

MAX_ALIASES = 100
MAX_NESTING = 20

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def compose(source: Source) -> list[yaml.Node]:
    """Return the top node of each document in the file."""
    try:
        _check_limits(source)
        return [node for node in yaml.compose_all(source.text, _LOADER) if not is_empty(node)]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        lines = source.text.rstrip("\n").split("\n")
        # At the end of the file, the fault is where the unfinished part began.
        if mark and mark.line >= len(lines):
            mark = getattr(error, "context_mark", None) or mark
        number = min(mark.line + 1, len(lines)) if mark else 0
        problem = getattr(error, "problem", None) or "it has a character that YAML forbids"
        tabs = number and "\t" in lines[number - 1]
        hint = "indent with spaces, not tabs" if tabs else "check the indentation, quotes and brackets there"
        raise InputError(f"broken YAML: {problem} ({source.at(number)})", hint) from error


def _check_limits(source: Source) -> None:
    aliases = depth = 0
    for event in yaml.parse(source.text, _LOADER):
        aliases += isinstance(event, yaml.AliasEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if aliases > MAX_ALIASES or depth > MAX_NESTING:
            limits = f"{MAX_ALIASES} aliases and {MAX_NESTING} levels"
            where = source.at(event.start_mark.line + 1 if event.start_mark else 0)
            raise InputError(f"over the YAML limits of {limits} ({where})", "write the lists out")


def is_empty(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and node.value.strip() in ("", "~", "null")


def origin_of(source: Source, node: yaml.Node) -> Origin:
    return source.at(node.start_mark.line + 1)


def text_of(source: Source, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        hint = "check the indentation, or put the entry in quotes"
        raise InputError(f"expected plain text here ({origin_of(source, node)})", hint)
    return str(node.value).strip()


def entries(source: Source, node: yaml.Node) -> list[yaml.Node]:
    if is_empty(node):
        return []
    if not isinstance(node, yaml.SequenceNode):
        hint = "start each entry with a dash and a space"
        raise InputError(f"expected a list here ({origin_of(source, node)})", hint)
    return [entry for entry in node.value if not is_empty(entry)]


def pairs(source: Source, node: yaml.Node) -> list[tuple[str, yaml.Node]]:
    """Return a mapping's keys in lower case, with their values. A repeated key is kept."""
    if not isinstance(node, yaml.MappingNode):
        hint = "an environment file has `dependencies:` and under it a list"
        raise InputError(f"expected `key: value` here ({origin_of(source, node)})", hint)
    return [(text_of(source, key).lower(), value) for key, value in node.value]
