"""What a README and a Dockerfile say about the versions of torch, Python and CUDA."""

import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from torchkiln.catalog.flavors import CORE, SERIES, release_date
from torchkiln.project.model import Project
from torchkiln.spec.inferred.instructions import Line, instructions
from torchkiln.spec.model import Hint, Pin, Spec, python_pin
from torchkiln.spec.rewrite import variant_in

_COMMAND = re.compile(r"\b(pip3?|conda|mamba|micromamba) +(install|create)\b(.*)")
_TORCH = re.compile(
    r"(?<![\w/.-])(?<!-c )(?<!-n )(?:py)?(torch(?:vision|audio)?)"
    r"((?:,?(?:[<>=]=?|[!~]=)\d+(?:\.\d+)*(?:\.\*)?)*)(?![\w.-])"
)
# "torch==1.12" and "PyTorch 1.12.1" are exact. "PyTorch 1.12" and "1.12.1 or later" are not.
_EXACT = re.compile(
    r"(?i)(?<![\w/.-])(?<!least )(?:py)?(?P<name>torch(?:vision|audio)?)[`*]*"
    r"(?: *==? *(?P<pinned>\d+\.\d+(?:\.\d+)?)|:? +\(?(?:version |v)?[`*]*(?P<named>\d+\.\d+\.\d+))"
    r"(?!\.?\w|\+(?!cu)|[`* (,]*(?:or|and) (?:later|newer|higher|above|greater|up))"
)
_PYTHON = re.compile(r"(?<![\w-])python==?(3\.\d+)")
_CUDA = re.compile(r"(?:cudatoolkit|pytorch-cuda|cuda-version)==?(\d+\.\d)|(?:\+|whl/(?:nightly/)?)(cu\d+)")
_FROM = re.compile(r"(?i)^\s*FROM\s+(?:--\S+\s+)?(\S+)")


@dataclass
class InstallHints:
    pins: list[Pin] = field(default_factory=list)
    hints: list[Hint] = field(default_factory=list)


def with_install_hints(project: Project, spec: Spec) -> Spec:
    """Return the spec with those hints as its weakest preferences. Another tool's lock leaves them nothing to say."""
    if spec.locked or not project.settings.infer:
        return spec
    found = read_install_hints(project.root, spec.files[0].parent)
    return replace(spec, preferred=spec.preferred + found.pins, hints=spec.hints + ([] if spec.hints else found.hints))


def read_install_hints(root: Path, folder: Path) -> InstallHints:
    """Return the first statement on each subject. Lines for the CPU or for ROCm are only ever alternatives."""
    found, lines = InstallHints(), list(instructions(root, folder))
    for line in lines:
        _read_command(found, line)
    for line in lines:  # a command says more than a sentence does
        _read_sentence(found, line)
    return found


def _read_sentence(found: InstallHints, line: Line) -> None:
    if any(pin.name == "torch" and any(pin.ranges) for pin in found.pins) or _COMMAND.search(line.text):
        return
    stated = [each for each in _EXACT.finditer(line.text) if not (line.is_optional or line.warns_of(each.start()))]
    versions = {each["name"].lower(): each["pinned"] or each["named"] for each in reversed(stated)}
    for name in (name for name in CORE if name in versions and "torch" in versions):
        release = versions[name] + ".*" * (versions[name].count(".") == 1)
        found.pins.append(Pin(name, (f"=={release}",), line.origin))


def _read_command(found: InstallHints, whole: Line) -> None:
    origin = whole.origin
    if base := _FROM.match(whole.text):
        line = _as_install_line(base[1])
    elif (command := _COMMAND.search(whole.text)) and not whole.warns_of(command.start()):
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
