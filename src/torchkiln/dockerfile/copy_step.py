"""COPY and ADD.

Apptainer brings every file in before %post starts. So each is parked first, and put in place at its turn.
"""

import posixpath
import re
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from torchkiln.dockerfile.context import Context, as_regex, parse_rules
from torchkiln.dockerfile.quoting import glob_words, has_wildcard, join, quote
from torchkiln.dockerfile.stage import Stage
from torchkiln.dockerfile.syntax import Instruction, split_words
from torchkiln.dockerfile.variables import absolute
from torchkiln.net.urls import file_name

PARKING = "/.kiln"

_FLAGS = {
    "COPY": ("from", "chown", "chmod", "link", "exclude", "parents"),
    "ADD": ("chown", "chmod", "link", "exclude", "checksum", "unpack"),
}
_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|t[gbx]z2?|tzst)$")


@dataclass(frozen=True)
class Files:
    """Where a stage's files can come from."""

    context: Context
    stage_named: Callable[[Instruction, str], str]
    """This gives the definition's name for the stage or image after --from."""

    def park(self, stage: Stage, instruction: Instruction, source: str, origin: str) -> list[str]:
        """Bring a source in from the context or from `origin`, and return the shell words for it."""
        path = _inside(source)
        if origin:
            # Apptainer would match a pattern on the host, and skip hidden files, so its folder is taken whole.
            taken = path if _fixed_part(path) == "." else _fixed_part(path)
            place = self._import(stage, instruction, taken, origin)
            rest = "*" if has_wildcard(taken) else path.removeprefix(posixpath.dirname(taken)).lstrip("/")
            return [f"{place}{word}" for word in _words(rest)]
        self._check(stage, instruction, path)
        stage.parked += [f".{word}" for word in _words(path)]
        return [f'"$kiln"/context{word}' for word in _words(path)]

    def select(self, stage: Stage, instruction: Instruction, source: str, origin: str, place: str) -> list[str]:
        """Do as `park` does for a step with --parents or --exclude, whose files are gathered in `place`."""
        path, parents = _inside(source), dict(instruction.flags).get("parents", "false") != "false"
        fixed = _fixed_part(path)
        if origin:
            root = self._import(stage, instruction, fixed, origin, within=posixpath.dirname(fixed))
        else:
            root = '"$kiln"/context'
            self._check(stage, instruction, path)
            stage.parked += [f".{word}" for word in _words(fixed if "**" in path else path)]
        # A source written as a/./b keeps only the parents after the dot.
        pivot = _inside(source.partition("/./")[0]) if parents and "/./" in source else "."
        excluded = [stage.text(instruction, value) for name, value in instruction.flags if name == "exclude"]
        tests = ["-regex", quote(rf"\./{as_regex(path)}(/.*)?")] if path != "." else []
        if excluded:
            # The patterns start in the folder that is copied. A source that is a file is judged by its name.
            inside, beside = (_excluding(start, excluded) for start in (pivot if parents else path, f"{path}/.."))
            is_a_file = "-false" if parents else f"-regex {quote(f'[.]/{as_regex(path)}')} ! -type d"
            tests.append(f"! {inside} ! \\( {is_a_file} {beside} \\)")
        stage.setup.append(" ".join(["kiln_select", root, place, *tests]))
        return [f"{place}{word}" for word in _words(pivot if parents else path)]

    def may_be_an_archive(self, source: str) -> bool:
        found = self.context.matches(_inside(source))
        return not found or any(_ARCHIVE.search(p.name) or (p.is_file() and tarfile.is_tarfile(p)) for p in found)

    def _check(self, stage: Stage, instruction: Instruction, path: str) -> None:
        stage.sources.append(path)
        found, selects = self.context.matches(path), {"parents", "exclude"} & set(dict(instruction.flags))
        for link in (each for each in found if each.is_symlink()):
            if selects or link.readlink().is_absolute() or (link.parent / link.readlink()).is_symlink():
                raise instruction.refuse(
                    f"the link {link.name} cannot be followed as in Docker", "name what it leads to"
                )
        if not found:
            problem = "matches nothing in the context" if has_wildcard(path) else "is not in the context"
            stage.warn(instruction, f"{path} {problem}, or .dockerignore hides it; --context names another folder")

    def _import(self, stage: Stage, instruction: Instruction, path: str, origin: str, within: str = "") -> str:
        if re.search(r'(?i)["\\\n$`]|\{\{|bootstrap:', path) or re.search(r"\s", within):
            raise instruction.refuse(f"Apptainer cannot copy {path!r} from another stage", "rename it there")
        name, place = self.stage_named(instruction, origin), f"from/{len(stage.imports)}"
        stage.imports.append((name, "/" if path == "." else f"/{path}", posixpath.join(PARKING, place, within, "")))
        if path == ".":
            stage.setup.append(f'kiln_strip "$kiln"/{place}')
        return f'"$kiln"/{place}'


def _inside(source: str) -> str:
    return posixpath.normpath(f"/{source}").lstrip("/") or "."


def _fixed_part(path: str) -> str:
    return "/".join(takewhile(lambda part: not has_wildcard(part), path.split("/"))) or "."


def _words(path: str) -> list[str]:
    return [f"/{word}" for word in glob_words(path)] if path != "." else [""]


def _excluding(folder: str, patterns: list[str]) -> str:
    """Return find's test for what the patterns leave out of a folder."""
    lines = [f"{'!' * each.startswith('!')}{folder}/{each.removeprefix('!')}" for each in patterns]
    return Context(Path(), parse_rules(lines)).find_expression().removesuffix(" -prune")


def copy(stage: Stage, instruction: Instruction, files: Files) -> None:
    flags = dict(instruction.flags)
    for name in flags.keys() - _FLAGS[instruction.keyword]:
        raise instruction.refuse(f"{instruction.keyword} --{name} has no equivalent", "write the step without it")
    *sources, target = instruction.as_list or split_words(instruction.text, stage.escape)
    if not sources:
        raise instruction.refuse(f"{instruction.keyword} needs a source and a destination", "add the other one")
    heredocs = {heredoc.opener: heredoc for heredoc in instruction.heredocs}
    origin = stage.text(instruction, flags.get("from", ""))
    before: list[str] = []
    words: list[str] = []
    archives: list[str] = []
    for source in sources:
        place = f'"$kiln"/line-{instruction.origin.line}-{len(words)}'
        if heredoc := heredocs.get(source):
            text = stage.value(instruction, heredoc.content, quotes=False).shell() if heredoc.expands else None
            words.append(f"{place}/{quote(heredoc.name)}")
            before.append(f"kiln_write {words[-1]} {text or quote(heredoc.content)}")
        elif re.match(r"https?://|git[@:]|ssh://", path := stage.text(instruction, source)):
            words.append(f"{place}/{quote(file_name(path) or 'download')}")
            _download(stage, instruction, path, words[-1], stage.text(instruction, flags.get("checksum", "")))
            if flags.get("unpack") in ("", "true"):
                archives.append(words[-1])
        else:
            if {"parents", "exclude"} & flags.keys():
                parked = files.select(stage, instruction, path, origin, place)
            else:
                parked = files.park(stage, instruction, path, origin)
            if instruction.keyword == "ADD" and flags.get("unpack") != "false" and files.may_be_an_archive(path):
                archives += parked
            words += parked
    stage.setup += [f"kiln_unpack {' '.join(archives)}"] if archives else []
    written = stage.value(instruction, target)
    into_folder = len(sources) > 1 or re.search(r"(/|(^|/)\.\.?)'?$", written.shell())
    options = [f"--{n}={stage.value(instruction, flags[n]).shell()}" for n in ("chown", "chmod") if n in flags]
    destination = absolute(stage, instruction, written).shell()
    destination += "/" if into_folder and destination != "/" else ""
    options += ["--unpack"] if archives else []
    command = ["copy", quote(str(instruction.origin)), *options, *words, destination]
    (stage.post if stage.has_shell else stage.setup).extend([*before, " ".join(command)])


def _download(stage: Stage, instruction: Instruction, url: str, place: str, checksum: str) -> None:
    if instruction.keyword == "COPY":
        raise instruction.refuse("COPY cannot take an address", "use ADD")
    if not url.startswith("http") or re.search(r"\.git(#.*)?$", url):
        raise instruction.refuse("ADD of a git repository has no equivalent", "use RUN git clone")
    if checksum and not re.fullmatch("sha256:[0-9a-f]{64}", checksum):
        raise instruction.refuse(f"{checksum!r} is not a checksum", "write sha256: and 64 hex digits")
    digest = checksum.removeprefix("sha256:")
    stage.setup.append(f"kiln_download {quote(str(instruction.origin))} {place} {join([url, digest])}")
