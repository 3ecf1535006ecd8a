"""pip's requirements format, which is also the format of a `pip:` section."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.spec.model import Address, Note
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.readers import local_project
from torchkiln.spec.readers.context import ReadContext, Source, path_of
from torchkiln.system.errors import InputError, suggest
from torchkiln.system.text import Origin

_SHORT = {
    "-r": "--requirement",
    "-c": "--constraint",
    "-e": "--editable",
    "-i": "--index-url",
    "-f": "--find-links",
    "-U": "--upgrade",
}
_WITH_VALUE = (
    *("--requirement", "--constraint", "--editable", "--index-url", "--extra-index-url", "--find-links"),
    *("--hash", "--trusted-host", "--no-binary", "--only-binary", "--use-feature", "--use-deprecated"),
    *("--config-settings", "--global-option", "--install-option"),
)
_SWITCHES = (
    *("--pre", "--no-index", "--prefer-binary", "--require-hashes", "--no-deps", "--no-build-isolation"),
    *("--no-cache-dir", "--upgrade", "--force-reinstall", "--ignore-installed"),
)
_FOR_A_BUILD = ("--config-settings", "--global-option", "--install-option")
_HASH = re.compile(r"""(?<!\S)--hash[=\s]\s*["']?([^\s"']+)["']?""", re.IGNORECASE)
_COMMENT = re.compile(r"(^|\s)#.*")
_OPTION_START = re.compile(r"(?<!\S)(?=--[a-z]|-[a-zA-Z])")
_OPTION = re.compile(r"(--[\w-]+|-[a-zA-Z])\s*=?\s*(.*)", re.DOTALL)
_PIP_LIST_HEADER = re.compile(r"\s*Package +Version.*\n-+ +-+.*")
_PIP_LIST_ROW = re.compile(r"^(\S+) +(\d\S*).*", re.MULTILINE)


def read(context: ReadContext, source: Source, *, constraints: bool = False) -> None:
    text = source.text
    if header := _PIP_LIST_HEADER.match(text):
        context.document.notes.append(Note("read", source.label, "it is the output of `pip list`"))
        text = "\n" * header[0].count("\n") + _PIP_LIST_ROW.sub(r"\1==\2", text[header.end() :])
    for number, line in _logical_lines(text):
        read_line(context, line, source.path.parent, source.at(number), constraints=constraints)


def read_line(context: ReadContext, line: str, folder: Path, origin: Origin, *, constraints: bool = False) -> None:
    """Read a requirement, options, or both. Relative paths start at `folder`."""
    context.check_size(origin)
    line = _COMMENT.sub("", line)
    hashes = tuple(each.lower() for each in _HASH.findall(line))
    requirement, *options = _OPTION_START.split(_HASH.sub("", line).strip())
    if hashes and not requirement.strip():
        raise InputError(f"this --hash belongs to no requirement ({origin})", "end the line before it with a backslash")
    if requirement.strip():
        item = parse_requirement(requirement, origin)
        item = replace(item, hashes=hashes or item.hashes)
        if constraints:
            context.document.constraints.append(item)
        else:
            local_project.add(context, item, folder, read)
    for option in options:
        found = _OPTION.match(option)
        assert found
        name, value = _SHORT.get(found[1], found[1].lower()), found[2].strip().strip("\"'")
        if name not in _WITH_VALUE + _SWITCHES:
            raise InputError(f"unknown pip option {found[1]} ({origin})", suggest(name, _SHORT.values()))
        if name in _WITH_VALUE and not value:
            raise InputError(f"{found[1]} needs a value ({origin})", "write it on the same line")
        _apply(context, name, value, folder, origin, constraints)
        if name in _SWITCHES and value:  # as in "--pre torch"
            read_line(context, value, folder, origin, constraints=constraints)


def _apply(context: ReadContext, name: str, value: str, folder: Path, origin: Origin, constraints: bool) -> None:
    document = context.document
    if name in ("--requirement", "--constraint"):
        if re.match(r"https?://", value):
            message = f"an include must be a file, since an address can change under the lock ({origin})"
            raise InputError(message, "download it and include the copy")
        with context.open(path_of(value, folder), origin) as included:
            read(context, included, constraints=constraints or name == "--constraint")
    elif name == "--editable":
        local_project.add(context, parse_requirement(value, origin, editable=True), folder, read)
    elif name in ("--index-url", "--extra-index-url", "--find-links"):
        url, is_default = context.index_address(value, folder), name == "--index-url"
        document.addresses.append(Address("links" if name == "--find-links" else "index", url, origin, (), is_default))
    elif name == "--no-index":
        document.without_pypi = origin
    elif name in ("--no-binary", "--only-binary"):
        chosen = document.no_binary if name == "--no-binary" else document.only_binary
        for package in value.replace(",", " ").split():
            chosen[canonicalize_name(package)] = origin
            if package == ":none:":
                chosen.clear()
    elif name in _FOR_A_BUILD:
        hint = "remove it; most builds also take their options as variables, which [build_env] in torchkiln.toml sets"
        document.refuse(f"{name} cannot be passed on to a package's build ({origin})", hint)
    else:
        document.notes.append(Note("dropped", name, "torchkiln decides how packages are installed", origin))


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield lines joined at backslashes, each with the number of its first line."""
    start, parts = 1, []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = _COMMENT.sub("", line).rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if joined := "".join(parts).strip():
                yield start, joined
            start, parts = number + 1, []
