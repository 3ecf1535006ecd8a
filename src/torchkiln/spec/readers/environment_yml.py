"""conda's environment.yml, and conda-lock.yml read as a list of exact pins."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

import yaml

from torchkiln.spec.conda_syntax import parse_conda
from torchkiln.spec.model import Address, Note
from torchkiln.spec.readers import requirements_txt
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.spec.readers.selectors import marker_for, selector_in
from torchkiln.spec.readers.tool_options import add_variable
from torchkiln.spec.readers.yaml_nodes import compose, entries, is_empty, origin_of, pairs, text_of
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, line_of

_WITHOUT_EFFECT = ("name", "platforms", "category", "description")


def recognizes(source: Source) -> bool:
    has_our_keys = re.search(r"(?im)^[ \t{\"']*(dependencies|channels|name|package)[\"' ]*:", source.text)
    return bool(
        has_our_keys or (source.path.suffix in (".yml", ".yaml") and re.search(r"(?m):( |$)|^ *- ", source.text))
    )


def read(context: ReadContext, source: Source) -> None:
    sections = [pair for top in compose(source) for pair in pairs(source, top)]
    keys = [key for key, _ in sections]
    if "package" in keys and "dependencies" not in keys:
        _read_conda_lock(context, source, dict(sections)["package"])
        return
    document = context.document
    for key, node in sections:
        origin = source.at(line_of(source.text, rf"(?i)^[ \"']*{re.escape(key)}\b"))
        if key == "dependencies":
            _read_dependencies(context, source, node)
        elif key == "pip":
            _read_pip(context, source, node)
        elif key == "channels":
            for entry in _selected(
                context, source, [node] if isinstance(node, yaml.ScalarNode) else entries(source, node)
            ):
                if not is_empty(entry):
                    document.addresses.append(Address("channel", text_of(source, entry), origin_of(source, entry)))
        elif key == "variables":
            _read_variables(context, source, node)
        elif key == "prefix":
            document.notes.append(Note("dropped", "prefix", "of the exporting machine alone", origin))
        elif meant := get_close_matches(key, ["dependencies", "channels", "variables"], n=1, cutoff=0.75):
            raise InputError(f"unknown key {key!r} ({origin})", f"did you mean {meant[0]}?")
        elif key not in _WITHOUT_EFFECT:
            document.notes.append(Note("dropped", f"`{key}:`", "torchkiln does not use this key", origin))
    packages = {item.origin for item in document.conda} | {item.origin for item in document.pip}
    for origin in document.selectors.keys() - packages:
        document.refuse(f"only a package's own line can be selected by Python ({origin})", "remove the selector")
    if not {"dependencies", "pip"} & set(keys):
        raise InputError(f"{source.label} has no `dependencies:`", "list the packages under that key")


def _read_variables(context: ReadContext, source: Source, node: yaml.Node) -> None:
    if not (is_empty(node) or isinstance(node, yaml.MappingNode)):
        raise InputError(f"expected `NAME: value` here ({origin_of(source, node)})", "write one variable on each line")
    values = dict(() if is_empty(node) else node.value)
    for key in _selected(context, source, list(values)):
        text_of(source, values[key])  # which refuses a list
        literal = values[key].value.replace("$", "$$")  # conda expands nothing
        add_variable(context.document, text_of(source, key), literal, origin_of(source, key))


def _read_dependencies(context: ReadContext, source: Source, node: yaml.Node) -> None:
    for entry in _selected(context, source, entries(source, node)):
        origin = origin_of(source, entry)
        context.check_size(origin)
        if not isinstance(entry, yaml.MappingNode):
            context.document.conda.append(parse_conda(text_of(source, entry), origin))
            continue
        for key, value in pairs(source, entry):
            if key == "pip" or (key.startswith("pip=") and isinstance(value, yaml.SequenceNode)):
                _read_pip(context, source, value)
            elif selector := re.fullmatch(r"sel\((.*)\)", key):
                item = parse_conda(text_of(source, value), origin_of(source, value))
                if _is_wanted(context, selector[1], item.name, item.origin):
                    context.document.conda.append(item)
            else:  # "- python: 3.10"
                version = re.sub(r"^(?=\d)", "=", text_of(source, value))
                context.document.conda.append(parse_conda(key + version, origin_of(source, value)))


def _selected(context: ReadContext, source: Source, nodes: Sequence[yaml.Node]) -> Iterator[yaml.Node]:
    """Yield the entries of a list, except those whose line has a selector for another platform."""
    lines = source.text.split("\n")
    for node in nodes:
        origin = origin_of(source, node)
        line = lines[min(origin.line, len(lines)) - 1]
        name = re.split(r"[\s=<>~!;]", line.strip(" -'\""))[0]
        if not (selector := selector_in(line)) or _is_wanted(context, selector, name, origin):
            yield node


def _is_wanted(context: ReadContext, selector: str, name: str, origin: Origin) -> bool:
    document = context.document
    try:
        marker = marker_for(selector, document.platform, origin)
    except InputError as error:
        document.refusals.append(error)
        return True
    if marker is None:
        document.notes.append(Note("dropped", name, "for another platform", origin))
    elif marker:
        document.selectors[origin] = marker
    return marker is not None


def _read_pip(context: ReadContext, source: Source, node: yaml.Node) -> None:
    for entry in _selected(context, source, entries(source, node)):
        requirements_txt.read_line(context, text_of(source, entry), source.path.parent, origin_of(source, entry))


def _read_conda_lock(context: ReadContext, source: Source, node: yaml.Node) -> None:
    document = context.document
    rows = []
    for entry in entries(source, node):
        fields = {k: v.value for k, v in pairs(source, entry) if isinstance(v, yaml.ScalarNode)}
        if not {"name", "version"} <= fields.keys():
            message = f"this package has no name or no version ({origin_of(source, entry)})"
            raise InputError(message, "write the file again with conda-lock")
        if fields.get("category", "main") == "main":
            rows.append((fields, origin_of(source, entry)))
    platforms = [fields.get("platform", "") for fields, _ in rows]
    ours = document.platform.conda_subdir
    platform = ours if ours in platforms or not platforms else platforms[0]
    document.exported = True
    document.notes.append(Note("read", source.label, f"it is a conda lock; its main {platform} versions are kept"))
    for fields, origin in rows:
        url, pin = fields.get("url", ""), f"{fields['name']}=={fields['version']}"
        if fields.get("platform", "") != platform:
            continue
        if fields.get("manager") == "pip":
            line = f"{fields['name']} @ {url}" if url.startswith("git+") else pin
            requirements_txt.read_line(context, line, source.path.parent, origin)
        else:
            item = parse_conda(pin, origin)
            if found := re.fullmatch(r"(.+)/[^/]+/[^/]+-([^-/]+)\.(?:conda|tar\.bz2)", url):
                item = replace(item, channel=found[1], build=found[2])
            document.conda.append(item)
