"""Writing translated stages as a definition file."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from torchkiln.dockerfile.context import Context
from torchkiln.dockerfile.copy_step import PARKING
from torchkiln.dockerfile.quoting import comment, join
from torchkiln.dockerfile.stage import Stage
from torchkiln.errors import InputError

# Apptainer fails on a section of 64 KiB, and joins sections of the same name.
_LONGEST_SECTION = 62_000
_BASE_RUNSCRIPT = "/.singularity.d/base-runscript"
_HELPERS = {
    found[1]: found[0]
    for found in re.finditer(
        r"^(?:#.*\n)*(kiln_\w+)\(\) [{(]\n(?:.*\n)*?[})]$",
        Path(__file__).with_name("helpers.sh").read_text(encoding="utf-8"),
        re.MULTILINE,
    )
}


def emit(stages: Iterable[Stage], context: Context, label: str) -> str:
    *earlier, last = stages
    header = comment(f"Converted from {label} by torchkiln. In the folder that is its build context, run:")
    parts = [f"{header}\n#     apptainer build IMAGE.sif THIS.def\n"]
    for stage in (*earlier, last):
        parts.append("Bootstrap: scratch" if stage.image == "scratch" else f"Bootstrap: docker\nFrom: {stage.image}")
        parts[-1] += f"\nStage: {stage.name}\n" if earlier else "\n"
        parts += _build_sections(stage, context, final=stage is last)
    parts += _section("environment", last.environment)
    parts += _section("labels", ["\n".join(f"{name} {text}" for name, text in last.labels.items())])
    parts += _section("runscript", ["\n".join(_runscript(last))])
    return "\n".join(parts)


def _build_sections(stage: Stage, context: Context, *, final: bool) -> Iterator[str]:
    for name, group in groupby(stage.imports, lambda entry: entry[0]):
        yield from _section(f"files from {name}", ["\n".join(f'"{path}" {place}' for _, path, place in group)])
    setup, post = list(stage.setup), list(stage.post)
    if final and stage.entrypoint is None and _runscript(stage):
        setup.append(f'cp "$kiln_root"/.singularity.d/runscript "$kiln_root"{_BASE_RUNSCRIPT}')
    # Without steps that change files, there is no need for the image to have a shell.
    has_post = stage.has_shell and any(re.search(r"^kiln_\w+ ", step, re.MULTILINE) for step in post)
    if setup or stage.imports:
        start = f"set +x\numask 022\nkiln_root=$APPTAINER_ROOTFS kiln=$APPTAINER_ROOTFS{PARKING} kiln_path=$PATH"
        ending = [] if has_post else ['chmod -R u+w "$kiln"\nrm -rf "$kiln"']
        steps = ['mkdir -p "$kiln"/context', *setup, *ending]
        helpers = [text.replace("IGNORED", context.find_expression()) for text in _helpers(steps)]
        yield from _section("setup", [start, *helpers, *steps])
    if has_post:
        start = f"set +x\nkiln_root='' kiln={PARKING} kiln_user='' kiln_path=$PATH:/usr/sbin:/usr/bin:/sbin:/bin"
        steps = ["kiln_begin", *post, "kiln_end"]
        yield from _section("post", [start, *_helpers(steps), *steps])


def _helpers(steps: Iterable[str]) -> list[str]:
    """Return the shell functions that these steps call, and those that they call in turn."""
    text = "\n".join(steps)
    used: set[str] = set()
    while new := set(re.findall(r"kiln_\w+", text)) & _HELPERS.keys() - used:
        used |= new
        text = "\n".join(_HELPERS[name] for name in new)
    return [definition for name, definition in _HELPERS.items() if name in used]


def _runscript(stage: Stage) -> list[str]:
    lines = [f"cd {stage.workdir.shell()} || exit"] if stage.workdir else []
    if stage.cmd:
        lines.append(f"[ $# -gt 0 ] || set -- {join(stage.cmd)}")
    if stage.entrypoint is not None:
        return [*lines, " ".join(filter(None, ["exec", join(stage.entrypoint), '"$@"']))]
    # The base image's own ENTRYPOINT is not known, but Apptainer has made a script of it.
    return [*lines, f'SINGULARITY_NO_EVAL=1 exec /bin/sh {_BASE_RUNSCRIPT} "$@"'] if lines else []


def _section(name: str, blocks: Iterable[str]) -> Iterator[str]:
    """Yield a section, in parts if it is long. Indenting it would change the text inside quotes."""
    kept: list[str] = []
    size = 0
    for block in filter(None, blocks):
        length = len(block.encode()) + 2
        if length > _LONGEST_SECTION:
            message = f"a step is over Apptainer's limit of {_LONGEST_SECTION} bytes: {block[:100].splitlines()[0]}"
            raise InputError(message, "put its text in a file, and COPY that")
        if size + length > _LONGEST_SECTION:
            yield f"%{name}\n" + "\n\n".join(kept) + "\n"
            kept, size = [], 0
        kept.append(block)
        size += length
    if kept:
        yield f"%{name}\n" + "\n\n".join(kept) + "\n"
