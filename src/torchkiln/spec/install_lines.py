"""What a README's install lines and a Dockerfile say about torch, Python and CUDA. They are read, and never run."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from torchkiln.catalog.flavors import CORE, SERIES, release_date
from torchkiln.project.model import Project
from torchkiln.spec.model import Hint, Pin, Spec, python_pin
from torchkiln.spec.rewrite import variant_in
from torchkiln.system.errors import InputError
from torchkiln.system.text import Origin, read_text

_FILES = (
    "[Rr][Ee][Aa][Dd][Mm][Ee]*",
    "INSTALL*",
    "doc*/[Ii][Nn][Ss][Tt][Aa][Ll][Ll]*",
    "Dockerfile*",
    "[Dd]ocker/Dockerfile*",
)
_COMMAND = re.compile(r"\b(pip3?|conda|mamba|micromamba) +(install|create)\b(.*)")
_TORCH = re.compile(
    r"(?<![\w/.-])(?<!-c )(?<!-n )(?:py)?(torch(?:vision|audio)?)"
    r"((?:,?(?:[<>=]=?|[!~]=)\d+(?:\.\d+)*(?:\.\*)?)*)(?![\w.-])"
)
_WARNS = re.compile(r"(?i)\b(not|never|avoid|instead of)\b|n't\b")
_PYTHON = re.compile(r"(?<![\w-])python==?(3\.\d+)")
_CUDA = re.compile(r"(?:cudatoolkit|pytorch-cuda|cuda-version)==?(\d+\.\d)|(?:\+|whl/(?:nightly/)?)(cu\d+)")
_FROM = re.compile(r"(?i)^\s*FROM\s+(?:--\S+\s+)?(\S+)")


@dataclass
class InstallHints:
    pins: list[Pin] = field(default_factory=list)
    hints: list[Hint] = field(default_factory=list)


def with_install_hints(project: Project, spec: Spec) -> Spec:
    """Return the spec with those hints as its weakest preferences. Another tool's lock leaves them nothing to say."""
    folder = spec.files[0].parent
    if spec.locked or not folder.is_relative_to(project.root):
        return spec
    found = read_install_hints(project.root, folder)
    return replace(spec, preferred=spec.preferred + found.pins, hints=spec.hints + ([] if spec.hints else found.hints))


def read_install_hints(root: Path, folder: Path) -> InstallHints:
    """Return the first statement on each subject. Lines for the CPU or for ROCm are only ever alternatives."""
    found = InstallHints()
    paths = (path for top in dict.fromkeys((folder, root)) for pattern in _FILES for path in sorted(top.glob(pattern)))
    for path in filter(Path.is_file, paths):
        with suppress(InputError):  # a README that cannot be read says nothing
            label = str(path.relative_to(root))
            for number, line in _lines(read_text(path, label, markdown=True)):
                _read_line(found, line, Origin(label, number))
    return found


def _read_line(found: InstallHints, line: str, origin: Origin) -> None:
    if base := _FROM.match(line):
        line = _as_install_line(base[1])
    elif (command := _COMMAND.search(line)) and not _WARNS.search(re.split(r"[,.:;] ", line[: command.start()])[-1]):
        line = command[3].partition(" #")[0].partition("`")[0]
    else:
        return
    known = {pin.name for pin in found.pins if any(pin.ranges)}
    if (python := _PYTHON.search(line)) and "python" not in known:
        found.pins.append(python_pin([f"=={python[1]}"], origin))
    packages = _TORCH.findall(line)
    if "torch" not in known and not re.search(r"cpu|rocm", line):
        for name, versions in (each for each in packages if each[0] in CORE):
            # People write ==1.12, and conda's =1.12, for the series.
            versions = re.sub(r"^==\d+(\.\d+)?$", r"\g<0>.*", re.sub(r"^=(?!=)", "==", versions))
            with suppress(InvalidSpecifier):
                SpecifierSet(versions)
                found.pins.append(Pin(name, (versions,), origin))
    cuda = _CUDA.search(line)
    # A CUDA version on another line belongs to another torch, once one is known.
    if cuda and not found.hints and not (packages and "torch" in known):
        variant = variant_in(cuda[2] or f"cuda{cuda[1]}") or f"cu{(cuda[1] or '').replace('.', '')}"
        found.hints.append(
            Hint(variant, base[1] if base else cuda[0].removeprefix("whl/").lstrip("+"), origin, weak=True)
        )


def _as_install_line(image: str) -> str:
    """Return what a base image's tag says, in the words of an install line."""
    name, _, tag = image.partition(":")
    if name.endswith("nvidia/pytorch") and (month := re.match(r"(\d\d)\.(0[1-9]|1[0-2])", tag)):
        # NVIDIA's monthly image has the torch that was about to be released.
        published = date(2000 + int(month[1]), int(month[2]), 1)
        series = next((each.last for each in SERIES if release_date(each.releases[0]) >= published), None)
        return f"torch=={series.major}.{series.minor}" if series else ""
    patterns = {
        "pytorch/pytorch": (r"(\d+\.\d+(?:\.\d+)?)-cuda(\d+\.\d).*", r"torch==\1 cudatoolkit=\2"),
        "nvidia/cuda": (r"(\d+\.\d).*", r"cudatoolkit=\1"),
        "python": (r"(3\.\d+).*", r"python=\1"),
    }
    pattern, words = next((each for key, each in patterns.items() if f"/{name}".endswith(f"/{key}")), ("$^", ""))
    matched = re.fullmatch(pattern, tag)
    return matched.expand(words) if matched else ""


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield lines joined at backslashes, with the defaults of a Dockerfile's ARGs filled in."""
    arguments = dict(re.findall(r"""(?m)^ARG +(\w+)=["']?([^\s"']+)""", text))
    start, joined = 1, ""
    for number, line in enumerate(text.split("\n"), 1):
        joined += line.rstrip().removesuffix("\\") + " "
        if not line.rstrip().endswith("\\"):
            yield start, re.sub(r"\$\{?(\w+)\}?", lambda found: arguments.get(found[1], found[0]), joined)
            start, joined = number + 1, ""
