"""COPY and ADD.

Apptainer brings every file in before %post starts. So each is parked first, and put in place at its turn.
"""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass

from torchkiln.dockerfile.context import Context
from torchkiln.dockerfile.quoting import glob_words, has_wildcard, join, quote
from torchkiln.dockerfile.stage import Stage
from torchkiln.dockerfile.syntax import Instruction, split_words
from torchkiln.dockerfile.variables import absolute
from torchkiln.net.urls import file_name

PARKING = "/.kiln"

_FLAGS = {"COPY": ("from", "chown", "chmod", "link"), "ADD": ("chown", "chmod", "link", "checksum", "unpack")}


@dataclass(frozen=True)
class Files:
    """Where a stage's files can come from."""

    context: Context
    stage_named: Callable[[Instruction, str], str]
    """This gives the definition's name for the stage or image after --from."""

    def park(self, stage: Stage, instruction: Instruction, source: str, origin: str) -> list[str]:
        """Bring a source in from the context or from `origin`, and return the shell words for it."""
        path = posixpath.normpath(f"/{source}").lstrip("/") or "."
        if origin:
            return self._from_stage(stage, instruction, path, self.stage_named(instruction, origin))
        if not has_wildcard(path) and not self.context.has(path):
            stage.warn(instruction, f"{path} is not in the context, or .dockerignore hides it")
        words = [f"/{word}" for word in glob_words(path)] if path != "." else [""]
        stage.sources.append(path)
        stage.mark(stage.setup, instruction, ["kiln_park " + " ".join(f".{word}" for word in words)])
        return [f'"$kiln"/context{word}' for word in words]

    def _from_stage(self, stage: Stage, instruction: Instruction, path: str, name: str) -> list[str]:
        if re.search(r'(?i)["\\\n$`]|\{\{|bootstrap:', path):
            raise instruction.refuse(f"Apptainer cannot copy {path!r} from another stage", "rename it there")
        place = f"from/{len(stage.imports)}"
        stage.imports.append((name, "/" if path == "." else f"/{path}", f"{PARKING}/{place}/"))
        if path == ".":
            stage.mark(stage.setup, instruction, [f'kiln_strip "$kiln"/{place}'])
            return [f'"$kiln"/{place}']
        names = glob_words("*") if has_wildcard(path) else [quote(posixpath.basename(path))]
        return [f'"$kiln"/{place}/{each}' for each in names]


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
    unpack = instruction.keyword == "ADD" and flags.get("unpack") != "false"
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
                stage.setup.append(f"kiln_unpack {words[-1]}")
        else:
            parked = files.park(stage, instruction, path, origin)
            if unpack:
                stage.setup.append(f"kiln_unpack {' '.join(parked)}")
            words += parked
    written = stage.value(instruction, target)
    into_folder = len(sources) > 1 or re.search(r"(/|(^|/)\.\.?)'?$", written.shell())
    options = [f"--{n}={stage.value(instruction, flags[n]).shell()}" for n in ("chown", "chmod") if n in flags]
    destination = absolute(stage, instruction, written).shell()
    destination += "/" if into_folder and destination != "/" else ""
    command = " ".join(["kiln_copy", *options, *(["--unpack"] if unpack else []), *words, destination])
    stage.mark(stage.post if stage.has_shell else stage.setup, instruction, [*before, command])


def _download(stage: Stage, instruction: Instruction, url: str, place: str, checksum: str) -> None:
    if instruction.keyword == "COPY":
        raise instruction.refuse("COPY cannot take an address", "use ADD")
    if not url.startswith("http") or re.search(r"\.git(#.*)?$", url):
        raise instruction.refuse("ADD of a git repository has no equivalent", "use RUN git clone")
    if checksum and not re.fullmatch("sha256:[0-9a-f]{64}", checksum):
        raise instruction.refuse(f"{checksum!r} is not a checksum", "write sha256: and 64 hex digits")
    stage.mark(stage.setup, instruction, [f"kiln_download {place} {join([url, checksum.removeprefix('sha256:')])}"])
