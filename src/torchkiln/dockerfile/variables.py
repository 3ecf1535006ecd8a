"""ARG, ENV, LABEL, WORKDIR and USER."""

import posixpath
import re
from collections.abc import Mapping

from torchkiln.dockerfile.build_args import may_be_secret
from torchkiln.dockerfile.stage import Stage
from torchkiln.dockerfile.syntax import Instruction, split_words
from torchkiln.dockerfile.words import Value, literal

# A shell cannot export these, so each RUN is given them by `env`.
_SHELLS_OWN = ("UID", "EUID", "GID", "PPID", "IFS", "OPTIND", "SHELLOPTS", "BASHOPTS")


def exportable(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)) and name not in _SHELLS_OWN


def declare_args(stage: Stage, instruction: Instruction, given: Mapping[str, str], outer: Mapping[str, Value]) -> None:
    """Declare ARGs. `given` are the --build-args, and `outer` are the ARGs before the first FROM."""
    kept: list[str] = []
    lines = []
    for word in split_words(instruction.text, stage.escape):
        name, has_default, default = word.partition("=")
        # An ENV wins over an ARG, and that of an unknown base image shows only at build time.
        yields = stage.config is None and name not in stage.args
        if name in given and may_be_secret(name, given[name]):
            if not exportable(name):
                raise instruction.refuse(
                    f"a shell cannot set {name!r}, which may be secret", "use letters, digits and _"
                )
            export = stage.export_arg(name, given[name])
            lines += [export] if name not in stage.env and name not in stage.base_env else []
            continue
        if name in given:
            stage.args[name] = literal(given[name])
        elif has_default:
            stage.args[name] = stage.freeze(stage.value(instruction, default), kept)
        elif name in outer:
            stage.args[name] = outer[name]
        else:
            stage.valueless.add(name)
        if name in stage.args and exportable(name) and name not in stage.env and name not in stage.base_env:
            export = f"export {name}={stage.args[name].shell()}"
            lines.append(f'[ -n "${{{name}+set}}" ] || {export}' if yields else export)
    stage.set(instruction, *kept, *lines)
    stage.environment += kept


def set_env(stage: Stage, instruction: Instruction) -> None:
    values = {name: stage.value(instruction, word) for name, word in _pairs(stage, instruction)}
    lines: list[str] = []
    # Every value sees the variables as they were before the instruction.
    for name, value in values.items():
        if set(re.findall(r"\$\{(\w+)", value.shell())) & values.keys() - {name}:
            values[name] = stage.freeze(value, lines)
    for name, value in values.items():
        if exportable(name):
            lines.append(f"export {name}={value.shell()}")
        elif name in _SHELLS_OWN:
            stage.warn(instruction, f"{name} is set only while building: Apptainer's shell keeps it for itself")
        else:
            raise instruction.refuse(f"Apptainer cannot set a variable named {name!r}", "use letters, digits and _")
    stage.env |= values
    stage.set(instruction, *lines)
    stage.environment += lines


def set_labels(stage: Stage, instruction: Instruction) -> None:
    for name, word in _pairs(stage, instruction):
        add_label(stage, instruction, name, stage.value(instruction, word).text)


def add_label(stage: Stage, instruction: Instruction, name: str, text: str | None) -> None:
    if text is None or not re.fullmatch(r"[^\s%#]\S*", name) or re.search(r"(?i)\{\{|\n|bootstrap:", name + text):
        stage.warn(instruction, f"the label {name!r} cannot be written in a definition, and is left out")
    else:
        stage.labels[name] = text


def set_workdir(stage: Stage, instruction: Instruction) -> None:
    kept: list[str] = []
    stage.workdir = stage.freeze(absolute(stage, instruction, stage.value(instruction, instruction.text)), kept)
    stage.set(instruction, *kept)
    stage.enter_workdir(instruction)
    stage.environment += [f"export {line}" for line in kept]  # the runscript needs it too
    stage.workdir_set_by = instruction


def absolute(stage: Stage, instruction: Instruction, path: Value) -> Value:
    """Return a path from the image's root. One that starts with an unknown variable is taken to be absolute."""
    first = next((part if isinstance(part, str) else part.text for part in path.parts if part), "")
    if first is not None and not first.startswith("/"):
        path = current_folder(stage, instruction) + literal("/") + path
    return path if path.text is None else literal("/" + posixpath.normpath(path.text).lstrip("/"))


def current_folder(stage: Stage, instruction: Instruction) -> Value:
    """Return the WORKDIR for a step that depends on it. Refuse the step if only an unknown base could tell."""
    if stage.workdir is None and stage.config is None:
        problem = f"this step depends on the WORKDIR of {stage.image}, which could not be looked up"
        raise instruction.refuse(
            problem, "convert where its registry answers, or put a line such as WORKDIR / before it"
        )
    return stage.workdir or literal("/")


def set_user(stage: Stage, instruction: Instruction) -> None:
    user = stage.value(instruction, instruction.text)
    is_root = user.text in ("root", "0", "root:root", "0:0")
    stage.user = None if is_root else instruction
    stage.set(instruction, "kiln_user=" + ("" if is_root else user.shell()))


def _pairs(stage: Stage, instruction: Instruction) -> list[tuple[str, str]]:
    words = split_words(instruction.text, stage.escape)
    if "=" not in words[0]:  # the old form: KEY, then the rest of the line
        name, *rest = instruction.text.split(None, 1)
        pairs = [(name, "=", value) for value in rest]
    else:
        pairs = [word.partition("=") for word in words]
    if not pairs or not all(name and sign for name, sign, _ in pairs):
        raise instruction.refuse(f"{instruction.keyword} takes KEY=value pairs", "put a value with spaces in quotes")
    return [(stage.text(instruction, name), value) for name, _, value in pairs]
