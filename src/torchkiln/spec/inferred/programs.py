"""The programs that a project's code starts, and the renderers that it asks for."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchkiln.spec.inferred.code import Code
from torchkiln.spec.rules import PROGRAMS, SIGNS, matches
from torchkiln.system.text import Origin

_FIRST_WORD = r"""\s*(?:shlex\.split\(\s*)?[\[(]?\s*[fr]?["']([A-Za-z][\w.+-]*)[ "']"""
_CALL = re.compile(
    rf"\b(?:subprocess\.(?:run|call|getoutput)|os\.(?:system|popen)|check_output|check_call|Popen)\({_FIRST_WORD}"
)
_VARIABLE = re.compile(rf"(?i)(?:cmd|command)\w* *={_FIRST_WORD}")


def started_programs(code: Code, files: Sequence[Path]) -> dict[str, Origin]:
    """Return each program that the files start by its name, with the first place. Those of the host are left out."""
    found: dict[str, Origin] = {}
    for path in files:
        if re.search(r"subprocess|os\.system|os\.popen", text := code.text_of(path)):
            # A variable's name says too little, unless what it holds is a known program.
            calls = [*_CALL.finditer(text), *(each for each in _VARIABLE.finditer(text) if each[1] in PROGRAMS)]
            for call, origin in _placed(code, path, calls):
                found.setdefault(call[1], origin)
    return {name: origin for name, origin in found.items() if not matches("system.not_for_an_image", name)}


def signs_of_libraries(code: Code, files: Sequence[Path]) -> Iterator[tuple[str, Origin]]:
    """Yield the conda packages that the files' words call for, as MUJOCO_GL=osmesa does."""
    for path in files:
        text = code.text_of(path)
        for sign, packages in SIGNS.items():
            for _, origin in _placed(code, path, list(re.finditer(sign, text))):
                yield from ((package, origin) for package in packages.split())


def _placed(code: Code, path: Path, found: Sequence[re.Match[str]]) -> Iterator[tuple[re.Match[str], Origin]]:
    """Yield the matches that are in no comment, each with its place."""
    for match in found:
        lines = match.string[: match.start()].split("\n")
        if "#" not in lines[-1]:
            yield match, Origin(code.project.label(path), len(lines))
