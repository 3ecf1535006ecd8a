"""Writing translated stages as a definition file."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from torchkiln.dockerfile import home
from torchkiln.dockerfile.build_args import SECRET_PREFIX
from torchkiln.dockerfile.context import Context
from torchkiln.dockerfile.copy_step import PARKING
from torchkiln.dockerfile.helpers import calls_a_helper, helpers_for
from torchkiln.dockerfile.quoting import comment, join
from torchkiln.dockerfile.stage import Stage
from torchkiln.system.errors import InputError

# Apptainer fails on a section of 64 KiB, and joins sections of the same name.
_LONGEST_SECTION = 62_000
_BASE_RUNSCRIPT = "/.singularity.d/base-runscript"
# Apptainer keeps every stage's root until the build ends, and this file says where.
_ROOT_FILE = "/.singularity.d/stage-root"


def emit(stages: Iterable[Stage], context: Context, label: str) -> str:
    *earlier, last = stages
    header = comment(f"Converted from {label} by torchkiln. In its build context: apptainer build IMAGE.sif THIS.def")
    parts = []
    for stage in (*earlier, last):
        is_empty = stage.image == "scratch" or stage.parent
        parts.append("Bootstrap: scratch" if is_empty else f"Bootstrap: docker\nFrom: {stage.image}")
        parts[-1] += f"\nStage: {stage.name}\n" if earlier else "\n"
        is_a_parent = any(other.parent == stage.name for other in (*earlier, last))
        parts += _build_sections(stage, context, final=stage is last, is_a_parent=is_a_parent)
    parts += _section("environment", [*last.environment, *home.environment_lines(last)])
    parts += _section("labels", [f"{name} {text}" for name, text in last.labels.items()])
    parts += _section("runscript", _runscript(last))
    return f"{header}\n" + "\n".join(parts)


def _build_sections(stage: Stage, context: Context, *, final: bool, is_a_parent: bool) -> Iterator[str]:
    imports = [(stage.parent, _ROOT_FILE, f"{PARKING}/")] if stage.parent else []
    for name, group in groupby([*imports, *stage.imports], lambda entry: entry[0]):
        yield from _section(f"files from {name}", [f'"{path}" {place}' for _, path, place in group])
    setup = [f"park {' '.join(dict.fromkeys(stage.parked))}"] if stage.parked else []
    if stage.parent:
        setup.insert(0, f'cp -af "$(cat "$kiln"/stage-root)"/. "$kiln_root" # this stage starts from {stage.parent}')
    setup += [
        f'kiln_write "$kiln"/arguments/{n} "${{{SECRET_PREFIX}{n}:?is required}}" 400' for n in sorted(stage.secrets)
    ]
    setup += stage.setup
    if is_a_parent:
        setup.append(f'echo "$kiln_root" >"$kiln_root"{_ROOT_FILE}')
    elif stage.parent:
        setup.append(f'rm "$kiln_root"{_ROOT_FILE}')
    if final and stage.entrypoint is None and _runscript(stage):
        setup.append(f'cp "$kiln_root"/.singularity.d/runscript "$kiln_root"{_BASE_RUNSCRIPT}')
    post = [*stage.post, *(home.build_lines(stage) if final else ())]
    # Without steps that change files, there is no need for the image to have a shell.
    has_post = stage.has_shell and calls_a_helper(post)
    parks = any('"$kiln"' in step for step in (*setup, *post)) or bool(stage.parked or stage.imports)
    if setup or stage.imports:
        start = "set +x; umask 022; kiln_root=$APPTAINER_ROOTFS kiln_path=$PATH"
        start += f' kiln=$APPTAINER_ROOTFS{PARKING}; mkdir -p "$kiln"/context' if parks else ""
        ending = ['chmod -R u+w "$kiln"; rm -rf "$kiln"'] if parks and not has_post else []
        helpers = [text.replace("IGNORED", context.find_expression()) for text in helpers_for(setup)]
        yield from _section("setup", [start, *helpers, *setup, *ending])
    if has_post:
        steps = ["kiln_begin", "\n", *post, *(['PATH=$kiln_path rm -rf "$kiln"'] if parks else [])]
        yield from _section("post", [*helpers_for(steps), *steps])
    elif comments := [line for line in stage.post if line.startswith("#")]:
        yield "".join(f"{line}\n" for line in comments)


def _runscript(stage: Stage) -> list[str]:
    lines = [*home.run_lines(stage), *([f"cd {stage.workdir.shell()} || exit"] if stage.workdir else [])]
    if stage.cmd:
        lines.append(f"[ $# -gt 0 ] || set -- {join(stage.cmd)}")
    if stage.entrypoint is not None:
        return [*lines, " ".join(filter(None, ["exec", join(stage.entrypoint), '"$@"']))]
    # The base image's own ENTRYPOINT is not known, but Apptainer has made a script of it.
    return [*lines, f'SINGULARITY_NO_EVAL=1 exec /bin/sh {_BASE_RUNSCRIPT} "$@"'] if lines else []


def _section(name: str, blocks: Iterable[str]) -> Iterator[str]:
    """Yield a section, in parts if it is long. A block is a line break alone where an empty line is to be."""
    kept: list[str] = []
    size = 0
    for block in filter(None, blocks):
        length = len(block.encode()) + 2
        if length > _LONGEST_SECTION:
            message = f"a step is over Apptainer's limit of {_LONGEST_SECTION} bytes: {block[:100].splitlines()[0]}"
            raise InputError(message, "put its text in a file, and COPY that")
        if size + length > _LONGEST_SECTION:
            yield f"%{name}\n" + "".join(kept)
            kept, size = [], 0
        # Indenting would change the text inside quotes.
        if block != "\n" or kept[-1:] not in ([], ["\n"]):
            kept.append(block if block == "\n" else f"{block}\n")
        size += length
    if kept:
        yield f"%{name}\n" + "".join(kept)
