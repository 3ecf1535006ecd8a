"""The lines of the files that tell people how to set a project up: READMEs, pages on installing, and Dockerfiles."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, read_text

_FILES = (
    "[Rr][Ee][Aa][Dd][Mm][Ee]*",
    "INSTALL*",
    "doc*/[Ii][Nn][Ss][Tt][Aa][Ll][Ll]*",
    "Dockerfile*",
    "[Dd]ocker/Dockerfile*",
)
_OPTIONAL = re.compile(
    r"(?i)optional|\bif you(?! have not| haven't| don't| do not)\b|alternativ|\bonly (needed|required|for|if)\b"
    r"|\b(for|to) (develop|contribut|run the tests|build the doc)|\b(windows|macos|os ?x)\b"
)
_SIDE_TOPIC = re.compile(
    r"(?i)\b(develop(ers?|ment|ing)|contribut\w+|(unit|running|run the) tests|tests|documentation|docs|lint\w*"
    r"|troubleshoot\w*|faq|known issues|news|updates|changelog)\b"
)
_WARNS = re.compile(r"(?i)\b(not|never|avoid|instead of)\b|n't\b")


@dataclass(frozen=True)
class Line:
    text: str
    origin: Origin
    is_optional: bool
    """This says whether it, its heading or the sentence that leads to it says that not everybody needs it."""

    @property
    def is_in_a_dockerfile(self) -> bool:
        return "Dockerfile" in self.origin.file

    def warns_of(self, position: int) -> bool:
        """Return whether the clause before a place in the line advises against what follows."""
        return bool(_WARNS.search(re.split(r"[,.:;] ", self.text[:position])[-1]))


def instructions(root: Path, folder: Path | None = None) -> Iterator[Line]:
    """Yield the lines of those files, first in a spec's folder and then at the top of the project."""
    tops = dict.fromkeys([folder, root] if folder and folder.is_relative_to(root) else [root])
    for path in filter(Path.is_file, (path for top in tops for each in _FILES for path in sorted(top.glob(each)))):
        with suppress(InputError):  # a README that cannot be read says nothing
            label = str(path.relative_to(root))
            yield from _in_context(read_text(path, label, markdown=True), label)


def _in_context(text: str, label: str) -> Iterator[Line]:
    headings: dict[int, str] = {}
    is_fenced, lead, comment = False, "", ""
    has_headings = "Dockerfile" not in label
    for number, line in _joined_lines(text):
        is_a_fence = line.lstrip().startswith(("```", "~~~"))
        is_fenced ^= is_a_fence
        heading = re.match(r"(#+) (.*)", line) if has_headings and not is_fenced else None
        if heading:
            # The first heading is the project's title, which may have any word.
            topic, depth, lead = heading[2] if headings else "", len(heading[1]), ""
            headings = {above: each for above, each in headings.items() if above < depth} | {depth: topic}
        topics = " ".join(headings.values())
        is_code = is_fenced or not has_headings or line.startswith(("    ", "\t")) or re.match(r"\$|pip|conda", line)
        context = f"{topics} {lead} {comment} {line}" if is_code else f"{topics} {line}"
        yield Line(line, Origin(label, number), bool(_OPTIONAL.search(context) or _SIDE_TOPIC.search(topics)))
        if is_a_fence or not line.strip():
            lead, comment = "" if is_a_fence and not is_fenced else lead, ""
        elif is_code and line.lstrip().startswith("#"):
            comment = line
        elif not (is_code or heading):
            lead = re.split(r"(?<=[a-z]\.) (?=[A-Z])", line.strip())[-1]


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield lines joined at backslashes, with the defaults of a Dockerfile's ARGs filled in."""
    arguments = dict(re.findall(r"""(?m)^ARG +(\w+)=["']?([^\s"']+)""", text))
    start, joined = 1, ""
    for number, line in enumerate(text.split("\n"), 1):
        if joined and line.lstrip().startswith("#"):  # Docker allows comments among the lines of one command
            continue
        joined += line.rstrip().removesuffix("\\") + " "
        if not line.rstrip().endswith("\\"):
            yield start, re.sub(r"\$\{?(\w+)\}?", lambda found: arguments.get(found[1], found[0]), joined)
            start, joined = number + 1, ""
