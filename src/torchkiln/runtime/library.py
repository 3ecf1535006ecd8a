"""Turning a RunSpec into bash: the assignments that start.sh reads, and the library itself. All logic is in bash."""

import json
import os
import re
import secrets
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from torchkiln.runtime.run_spec import WAYS, Caller, Mount, RunSpec
from torchkiln.runtime.runtimes import RUNTIMES
from torchkiln.system import process
from torchkiln.system.assets import RECORD_LIBRARY, START_LIBRARY, START_PARTS
from torchkiln.system.files import write_private

Value = str | int | Path | Sequence[str | Path] | None


def assignments(spec: RunSpec) -> list[str]:
    """Return the lines that describe a run to the library. They never hold the values of `spec.env`."""
    image, runtime, traits = spec.image, spec.runtime, WAYS[spec.way]
    lines = (
        assign(image=image.path, tag=image.tag if RUNTIMES[runtime.name].uses_tags else ""),
        assign(machine=image.machine, gpu=spec.gpu, no_gpu_flag=not runtime.gpu_flag),
        assign(runtime=RUNTIMES[runtime.name].function, program=runtime.program, options=runtime.options),
        assign(program_dir=runtime.program_dir, image_dir=runtime.image_dir),
        assign(modules=spec.modules, login=bool(spec.modules) and traits.on_a_compute_node, libraries=spec.libraries),
        assign(workdir=spec.workdir, inner_workdir=spec.inner_workdir, project=spec.project),
        assign(mounts=[_written(mount) for mount in spec.mounts if not (mount.on_node or mount.required)]),
        assign(
            node_mounts=[_written(mount) for mount in spec.mounts if mount.on_node],
            binds=[_written(mount) for mount in spec.mounts if mount.required],
        ),
        assign(data=[pack.source for pack in spec.data], data_targets=[pack.target for pack in spec.data]),
        assign(site_env=[f"{name}={value}" for name, value in spec.site_env.items()], env_file=spec.env_file),
        assign(models=spec.models, offline=traits.on_a_compute_node),
        assign(local_dir=spec.local_dir if traits.on_a_compute_node else "", uses=spec.uses),
        assign(extras=spec.extras.folder if spec.extras else "", prepare_jobs=spec.prepare_jobs),
        assign(caller=_as_a_caller(spec) if spec.prepare_jobs else ""),
        *_recording_assignments(spec),
    )
    return list(filter(None, lines))


def _as_a_caller(spec: RunSpec) -> str:
    binds = tuple(mount for mount in spec.mounts if mount.required)
    caller = Caller(
        binds=binds, data=spec.data, extras=spec.extras, record=spec.recording.path if spec.recording else ""
    )
    return json.dumps(caller.model_dump(exclude_defaults=True))


def _recording_assignments(spec: RunSpec) -> Iterator[str]:
    if recording := spec.recording:
        yield assign(record=recording.path, build=spec.image.id, commit=recording.commit)
        yield assign(reads=recording.reads, stamps=recording.stamps, writes=recording.writes, ignored=recording.ignored)
        yield assign(hub_folders=recording.models, code=recording.code, code_in=recording.root)


def call_record_library(function: str, *arguments: str | Path, spec: RunSpec | None = None) -> str:
    """Run a function of record.sh on this host, and return what it prints."""
    script = "\n".join([*(assignments(spec) if spec else ()), 'source "$0"', '"$@"'])
    done = process.capture(["/bin/bash", "--norc", "-pc", script, RECORD_LIBRARY, function, *arguments])
    return done.require("recording the run").stdout.strip()


def assign(**values: Value) -> str:
    """Return one line that sets kiln_NAME for each value that is not empty."""
    return " ".join(f"kiln_{name}={_as_bash(value)}" for name, value in values.items() if value)


def library_text(*parts: Path) -> str:
    """Return start.sh with the other parts of the library that a script needs."""
    return "\n".join(path.read_text(encoding="utf-8") for path in (*parts, *START_PARTS, START_LIBRARY))


def standalone_script(spec: RunSpec, call: str, *, parts: Sequence[Path] = (), **values: Value) -> str:
    """Return a script that holds its own copy of the library, and so needs no torchkiln and outlasts an upgrade."""
    heading = ["#!/bin/bash", "# Written by torchkiln."]
    return "\n".join([*heading, *assignments(spec), assign(**values), "", library_text(*parts), call, ""])


def env_variable(spec: RunSpec) -> dict[str, str]:
    """Return the variable that carries `spec.env` into the image, in digits that no runtime can misread."""
    return {"KILN_ENV": " ".join(f"{byte:03o}" for byte in _exports(spec.env))} if spec.env else {}


def parse_env_variable(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that `env_variable` carries."""
    words = shlex.split(os.fsdecode(bytes(int(digits, 8) for digits in environ.get("KILN_ENV", "").split())))
    return dict(word.partition("=")[::2] for word in words[1::2])


def with_env_file(spec: RunSpec, path: Path, *, write: bool = True) -> RunSpec:
    """Move the values of `spec.env` into a file that only the user can read, and return the spec that names it."""
    if not spec.env:
        return spec
    if write:
        write_private(path, _exports(spec.env))
    return spec.changed(env={}, env_file=str(path))


def new_env_file(folder: Path) -> Path:
    """Return a free path for `with_env_file`. A name made from the content would let others guess a short secret."""
    return folder / f"{secrets.token_hex(8)}.sh"


def quote(word: str) -> str:
    """Quote one word for bash. sbatch refuses a script with a carriage return in it, so such characters are escaped."""
    if not re.search(r"[\x00-\x1f\x7f\udc80-\udcff]", word):
        return shlex.quote(word)
    plain = {byte: chr(byte) for byte in range(32, 127)} | {10: r"\n", 39: r"\'", 92: r"\\"}
    return "$'" + "".join(plain.get(byte, rf"\x{byte:02x}") for byte in word.encode(errors="surrogateescape")) + "'"


def _exports(env: Mapping[str, str]) -> bytes:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items()).encode(
        errors="surrogateescape"
    )


def _as_bash(value: Value) -> str:
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, str | Path):
        return quote(os.fspath(value))
    return f"({' '.join(map(_as_bash, value or ()))})"


def _written(mount: Mount) -> str:
    """Return a mount as the library reads it, which is from the right, so that the source may hold a colon."""
    target = "" if mount.target == mount.source else mount.target
    if target or mount.read_only or mount.source.endswith((":ro", ":rw")):
        return f"{mount.source}:{target}:{'ro' if mount.read_only else 'rw'}"
    return mount.source
