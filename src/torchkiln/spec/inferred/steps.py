"""The packages that a README's install commands and a Dockerfile's system packages add to a spec."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.utils import canonicalize_name

from torchkiln.net.urls import redact
from torchkiln.project.model import Project
from torchkiln.spec.conda_syntax import parse_conda
from torchkiln.spec.further import PACKAGE_FILES
from torchkiln.spec.inferred.instructions import Line, instructions
from torchkiln.spec.model import Addition, CondaItem, Document, Note, PipItem, Spec
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.readers import local_project, requirements_txt
from torchkiln.spec.readers.context import ReadContext, path_of
from torchkiln.spec.rewrite import rewrite
from torchkiln.spec.rules import conda_for_debian, is_public, matches
from torchkiln.spec.search import is_for_a_side_purpose
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin

# A command counts only where one can start. In the middle of a sentence, the words after it are no packages.
_COMMAND = re.compile(
    r"(?:^[\s>$%!*-]*(?:\d+\. +)?|`|<pre/?>|<code>|&&|;)\s*(?:(?:RUN|sudo|--mount=\S+|\w+=\S+|python[\d.]* -m|uv) +)*"
    r"(?P<tool>pip3?|conda|mamba|micromamba|apt|apt-get|uv|poetry)(?: +-\S+)* +(?:install|create|sync)\b"
    r"(?P<words>(?:(?!&&|</|\s#|\s\d?>\s?/)[^`;|])*)"
)
_OPTION_WITH_VALUE = re.compile(
    r"-[rcefinptoCE]|--(requirement|constraint|editable|find-links|(extra-)?index(-url)?|channel|name|prefix|file|target"
    r"|trusted-host|(no|only)-binary|extras?|group|with|python|(default-)?timeout|upgrade-strategy|config-settings)"
)
_SOURCES = ("-f", "--find-links", "-i", "--index", "--index-url", "--extra-index-url")
_NO_PACKAGE = re.compile(
    r"(?i)(a|an|and|as|by|for|from|if|in|is|it|of|on|or|the|then|to|with|your?\b.*|my[-_].*|x+|packages?([-_]?name)?)$"
)
_HARDWARE = re.compile(r"(?i)(^|[\W_])(cpu|gpu|cuda\d*|cu\d+|rocm\d*|amd|tpu|xpu|npu|arm|metal|mlx)([\W_]|$)")


@dataclass
class Steps:
    """What the steps ask for, whether or not the spec has it too."""

    additions: list[Addition] = field(default_factory=list)
    left_out: list[tuple[str, Note]] = field(default_factory=list)
    """Each of these has the package's name, if that is known, and says why it is not taken."""


def read_steps(project: Project, spec: Spec, own: Sequence[str]) -> Steps:
    """Return the steps of a project whose own packages have these names."""
    reader = _Reader(project.root, spec, own, Steps())
    for line in instructions(project.root, spec.files[0].parent):
        for command in () if line.text.lstrip().startswith("#") else _COMMAND.finditer(line.text):
            if not line.warns_of(command.start()):
                reader.read(line, command["tool"], command["words"])
    return reader.steps


@dataclass
class _Reader:
    root: Path
    spec: Spec
    own: Sequence[str]
    steps: Steps

    def read(self, line: Line, tool: str, text: str) -> None:
        names, options = _arguments(text)
        if line.is_optional or any(map(_NO_PACKAGE.match, names)):
            return
        if tool.startswith("apt"):
            self._system_packages(names, line.origin)
        elif line.is_in_a_dockerfile:  # its other steps also install notebooks, editors and servers
            return
        elif tool in ("uv", "poetry"):
            extras = [value for option, value in options if option in ("--extra", "--extras", "-E")]
            self._pip([f".[{','.join(' '.join(extras).split())}]"], [], line.origin)
        elif tool.startswith("pip"):
            self._pip(names, options, line.origin)
        else:
            self._conda(names, [value for option, value in options if option in ("-c", "--channel")], line.origin)

    def _system_packages(self, names: Sequence[str], origin: Origin) -> None:
        for name in (name.partition("=")[0] for name in names if re.match("[a-z]", name)):
            if (likes := conda_for_debian(name)) is None:
                why = "no like of it is known; `torchkiln add --conda NAME` adds one of conda-forge's"
                self._leave_out(name, f"the system package {name}", why, origin)
            for each in likes or ():
                why = "it is conda-forge's like of a system package that the project installs"
                self.steps.additions.append(Addition("system", parse_conda(each, origin), why))

    def _conda(self, names: Sequence[str], channels: Sequence[str], origin: Origin) -> None:
        for name in names:
            with suppress(InputError):  # it is a placeholder, or a variable of the shell
                item = parse_conda(name, origin)
                if other := [c for c in (*channels, item.channel) if c and not matches("channels.usual", c)]:
                    named = replace(item, channel="")
                    for each in rewrite(Document(self.spec.platform, conda=[named])).conda:
                        why = f"it is from another channel; to take it: torchkiln add --conda {other[0]}::{each.name}"
                        self._leave_out(each.name, each.name, why, origin)
                else:
                    self._take(Document(self.spec.platform, conda=[replace(item, channel="", build="")]))

    def _pip(self, names: Sequence[str], options: Sequence[tuple[str, str]], origin: Origin) -> None:
        context = ReadContext(self.root, Document(self.spec.platform))
        folder = (self.root / origin.file).parent
        for option, value in options:
            if option in _SOURCES:
                with suppress(InputError):
                    source = "--find-links" if option in _SOURCES[:2] else "--extra-index-url"
                    requirements_txt.read_line(context, f"{source} {value}", folder, origin)
            elif option in ("-r", "--requirement"):
                self._further_file(context, [path_of(value, start) for start in (folder, self.root)], origin)
        for word in (*names, *(value for option, value in options if option in ("-e", "--editable"))):
            with suppress(InputError):  # it is a placeholder, or a variable of the shell
                item = parse_requirement(word, origin)
                if item.name in self.own or (item.url and path_of(item.url, self.root) == self.root):
                    self._extras(context, item)
                else:
                    context.document.pip.append(item)
        self._take(context.document)

    def _further_file(self, context: ReadContext, places: Sequence[Path], origin: Origin) -> None:
        path = next((each for each in places if each.is_relative_to(self.root) and each.is_file()), None)
        if not path or path in self.spec.files:
            return
        label = context.label(path)
        if is_for_a_side_purpose(path.stem) or _HARDWARE.search(path.stem):
            why = f"it seems to be for development or for one kind of machine; list `-r {label}` in the spec to take it"
            self._leave_out("", label, why, origin)
            return
        try:
            with context.open(path, origin) as source:
                requirements_txt.read(context, source)
        except InputError as error:
            self._leave_out("", label, error.message, origin)

    def _extras(self, context: ReadContext, item: PipItem) -> None:
        for extra in item.extras if any((self.root / name).is_file() for name in PACKAGE_FILES) else ():
            if is_for_a_side_purpose(extra) or _HARDWARE.search(extra):
                why = "it seems to be for development or for one kind of machine; --extra takes it"
                self._leave_out("", f"the extra {extra}", why, item.origin)
                continue
            try:
                local_project.add_dependencies(
                    context, replace(item, extras=(extra,)), self.root, requirements_txt.read
                )
            except InputError as error:
                self._leave_out("", f"the extra {extra}", error.message, item.origin)

    def _take(self, document: Document) -> None:
        """Add a step's packages. A server or a folder that only prose names is not used without the user's word."""
        step = rewrite(document)
        known = {each.url for each in self.spec.addresses}
        servers = [a for a in step.of_kind("index", "links") if a.url not in known and not is_public(a.url)]
        items: list[PipItem | CondaItem] = [*step.pip, *step.conda]
        for item in (item for item in items if not matches("pip.installers", item.name)):
            if isinstance(item, PipItem) and item.url:
                name = item.name or canonicalize_name(re.sub(r"(\.git)?(@[^/]*)?/?$", "", item.url).rpartition("/")[2])
                why = f"it is no release of an index; to take it: torchkiln add {shlex.quote(redact(str(item)))}"
                if name not in self.own:
                    self._leave_out(name, name, why, item.origin)
            elif canonicalize_name(item.name) in self.own:
                continue
            elif servers:
                why = f"it is to come from {redact(servers[0].url)}; list both in the spec to take it"
                self._leave_out(item.name, item.name, why, item.origin)
            else:
                if isinstance(item, PipItem):  # a tag would tie it to one build of torch
                    item = replace(item, specifier=re.sub(r"\+[^,]*", "", item.specifier))
                self.steps.additions.append(Addition("step", item, "the README's install steps ask for it"))

    def _leave_out(self, name: str, what: str, why: str, origin: Origin) -> None:
        self.steps.left_out.append((name, Note("left out", what, why, origin)))


def _arguments(text: str) -> tuple[list[str], list[tuple[str, str]]]:
    """Return a command's plain words, and its options with their values."""
    try:
        words: Iterator[str] = iter(shlex.split(text))
    except ValueError:
        return [], []
    names, options = [], []
    for word in words:
        option, _, value = word.partition("=")
        if not word.startswith("-"):
            names.append(word)
        elif _OPTION_WITH_VALUE.fullmatch(option):
            options.append((option, value or next(words, "")))
    return names, options
