"""RUN with its mounts, and the instructions that say what a container starts."""

import csv
import posixpath
import re

from torchkiln.dockerfile.copy_step import Files
from torchkiln.dockerfile.quoting import has_wildcard, join, quote, quote_pieces
from torchkiln.dockerfile.stage import Stage
from torchkiln.dockerfile.syntax import Instruction
from torchkiln.dockerfile.variables import absolute, current_folder, exportable
from torchkiln.dockerfile.words import literal

_ALIASES = {"dst": "target", "destination": "target", "src": "source", "readwrite": "rw"}
_RELATIVE = r"""["']?[\w.][^\s:]*(?!\S)"""
_USES_CURRENT_FOLDER = re.compile(
    rf"""(?<![^\s="'])\.\.?/|[\w-] +\.\.?(?=$|[\s;\[])(?<!then \.)(?<!do \.)|\$[{{(]?(PWD|pwd)\b|(?:^|[;&] *)pwd\b"""
    rf"|(?<!\S)>>? *{_RELATIVE}|\b(cd|mkdir( -p)?|touch|install -r) +{_RELATIVE}|\bgit clone(?![^;&\n]* [/$~])"
)


def run(stage: Stage, instruction: Instruction, files: Files) -> None:
    stage.has_shell = True
    before: list[str] = []
    for name, value in instruction.flags:
        if name == "mount":
            before += _mount(stage, instruction, files, value, len(before))
        elif name == "network":
            before += [f"kiln_no_network {quote(str(instruction.origin))}"] if value == "none" else []
        elif (name, value) != ("security", "sandbox"):
            raise instruction.refuse(f"RUN --{name} has no equivalent", "write the step without it")
    # Podman's local images are in no registry, so they could never be looked up.
    if _uses_current_folder(instruction) and not stage.image.startswith("localhost/"):
        current_folder(stage, instruction)
    elif stage.workdir is None and stage.config is None and not any("WORKDIR" in each for each in stage.warnings):
        stage.warn(instruction, f"the WORKDIR of {stage.image} could not be looked up, so RUN starts in /")
    unexported = [f"{quote(n)}={v.shell()}" for n, v in (stage.args | stage.env).items() if not exportable(n)]
    start = " ".join(["run", quote(str(instruction.origin)), *(["env", *unexported] if unexported else [])])
    lone = instruction.heredocs[0] if [each.opener for each in instruction.heredocs] == [instruction.text] else None
    if (words := instruction.as_list) is not None:
        lines = [f"{start} {join(words)}"]
    elif lone and lone.content.startswith("#!"):
        script = f'"$kiln"/line-{instruction.origin.line}'
        lines = [f"kiln_write {script} {quote(lone.content)} 755", f"{start} {script}"]
    else:
        bodies = ["\n" + "".join(each.raw for each in instruction.heredocs)] if instruction.heredocs else []
        lines = [
            f"{start} {join(stage.shell)} {quote_pieces([lone.content] if lone else [*instruction.pieces, *bodies])}"
        ]
    stage.post.append("\n".join([f"({'; '.join(before)}", *lines, "kiln_unmount)"] if before else lines))


def _uses_current_folder(instruction: Instruction) -> bool:
    """Return whether a step names a relative path before it has changed to a folder of its own."""
    text = "\n".join(
        [" ".join(instruction.as_list or [instruction.text]), *(each.content for each in instruction.heredocs)]
    )
    return bool(_USES_CURRENT_FOLDER.search(re.split(r"""\b(?:cd|pushd) +["']?[/$~]""", text)[0]))


def _mount(stage: Stage, instruction: Instruction, files: Files, written: str, number: int) -> list[str]:
    fields = (field.partition("=") for field in next(csv.reader([written.strip("'")]), []))
    options = {_ALIASES.get(key.lower(), key.lower()): value if sign else "true" for key, sign, value in fields}

    def option(name: str, default: str = "") -> str:
        return stage.text(instruction, options[name]) if name in options else default

    kind, place = option("type", "bind"), f'"$kiln"/mount-{instruction.origin.line}-{number}'
    owner = f"{option('uid', '0')}:{option('gid', '0')}"
    if kind == "secret":
        name = option("id") or option("source") or posixpath.basename(option("target"))
        path = option("target", "" if "env" in options else f"/run/secrets/{name}")
        path = path and posixpath.join("/run/secrets", path)
        return _secret(stage, instruction, name, path, option("env"), option("required") == "true", owner)
    if kind not in ("bind", "cache", "tmpfs") or (kind == "cache" and "from" in options):
        raise instruction.refuse(f"--mount={written} has no equivalent", "fetch the files first, and COPY them")
    if "target" not in options:
        raise instruction.refuse("the mount has no target", "add target=PATH")
    target = absolute(stage, instruction, stage.value(instruction, options["target"]))
    if kind == "bind":
        if has_wildcard(source := option("source", ".")):
            raise instruction.refuse("a mount's source cannot be a pattern", "name a file or a folder")
        [parked] = files.park(stage, instruction, source, option("from"))
        return [f"kiln_mount_copy {parked} {place} {target.shell()}"]
    if kind == "cache":  # shared by the steps of this build, but not kept for the next
        place = '"$kiln"/cache/' + quote(re.sub(r"\W", "_", option("id") or target.shell()))
    mode = option("mode", "755" if kind == "cache" else "1777")
    return [f"kiln_mount_folder {place} {target.shell()} {join([mode, owner])}"]


def _secret(
    stage: Stage, instruction: Instruction, name: str, path: str, env: str, required: bool, owner: str
) -> list[str]:
    if not name or (env and not exportable(env)):
        raise instruction.refuse("the secret needs an id, and its env a plain name", "write id=NAME")
    variable = "BUILD_SECRET_" + re.sub(r"[^A-Z0-9]", "_", name.upper())
    parked = f'"$kiln"/secrets/{variable}'
    stage.warn(instruction, f"to give the secret {name!r}, build with {variable}=FILE in the environment")
    given = f'"${{{variable}:{"?is required" if required else "-"}}}"'
    stage.setup.append(f"kiln_park_secret {given} {parked}")
    uses = [f"kiln_mount_secret {parked} {literal(path).shell()} {quote(owner)}"] if path else []
    if env:
        uses.append(f"{env}=$(cat {parked}); export {env}")
    return [f"if [ -e {parked} ]; then {use}; fi" for use in uses]


def set_shell(stage: Stage, instruction: Instruction) -> None:
    if not instruction.as_list:
        raise instruction.refuse("SHELL takes a JSON list", 'write SHELL ["/bin/bash", "-c"]')
    stage.shell = tuple(instruction.as_list)


def set_command(stage: Stage, instruction: Instruction) -> None:
    words = instruction.as_list
    words = [*stage.shell, instruction.text] if words is None else words
    if instruction.keyword == "CMD":
        stage.cmd, stage.cmd_is_own = words, True
    else:
        stage.entrypoint = [] if words == [""] else words
        if not stage.cmd_is_own:  # an inherited CMD was meant for another entrypoint
            stage.cmd = []
