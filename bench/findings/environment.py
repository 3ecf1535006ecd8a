"""What leaks in from the host, and what a long job will miss."""

from __future__ import annotations

import os
import shlex
from pathlib import PurePath
from typing import Iterator

from ..facts import numbers
from .case import Case, Finding

_SHARED_DISKS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "panfs", "wekafs", "dvs", "fuse.glusterfs")
_LONGEST_TMPDIR = 107 - len("/pymp-12345678/listener-12345678")


def judge(case: Case) -> Iterator[Finding]:
    around = case["environment"]
    yield from leaks(case)
    yield from _glibc(case)
    if around["compiler"] and numbers(case["torch"]["version"]) >= (2,):
        fix = "build with the setting compiler = true, or load a compiler's module for a plain environment"
        yield Finding("no-compiler", "warning", f"torch.compile will fail: {around['compiler']}", fix)
    if case["compile"] and case["compile"]["failure"]:
        fix = "it needs torch 2, a C++ compiler with OpenMP, Python's headers and, on a GPU, torch's own Triton"
        yield Finding("compile-failed", "error", f"torch.compile fails: {case['compile']['failure']}", fix)
    elif case["compile"]:
        yield Finding("compile-works", "ok", f"torch.compile works on {case['compile']['device']}")
    for path in around.get("extension_locks", ()):
        message = f"{path} is left by a compile, and loading that extension waits until it is gone"
        yield Finding("extension-lock", "warning", message, f"if no job is compiling now: rm {shlex.quote(path)}")
    for name in around["dangling"]:
        message = f"{name} names a path that is not here, so HTTPS will fail"
        yield Finding("certificates-missing", "warning", message, f"unset {name}")
    if case["statx_hangs"]:
        message = "Rust and Java programs will hang on this image's files: its mount never answers a statx call"
        fix = "the runtime's squashfuse needs another libfuse3 than 3.18; until it has one, export APPTAINER_UNSQUASH=1"
        yield Finding("statx-hangs", "warning", message, f"{fix}, or unload the runtime so that torchkiln uses its own")
    if len(os.fsencode(around.get("tmpdir", ""))) > _LONGEST_TMPDIR:
        message = f"{around['tmpdir']} is too long a path for a socket, so a DataLoader with workers will hang"
        yield Finding("tmpdir-too-long", "warning", message, "export TMPDIR as a shorter path, such as a link to it")
    if case["gpu_count"]:
        yield from _shared_caches(case)


def leaks(case: Case) -> Iterator[Finding]:
    around = case["environment"]
    places: dict[tuple[str, str], list[str]] = {}
    for module, place in around["shadows"].items():
        places.setdefault((place["through"], place["folder"]), []).append(module)
    for (through, folder), modules in places.items():
        names = ", ".join(modules[:5]) + (f" and {len(modules) - 5} more" if len(modules) > 5 else "")
        fix = "unset PYTHONPATH" if through == "PYTHONPATH" else "export PYTHONNOUSERSITE=1"
        yield Finding("host-packages", "warning", f"{folder} replaces this environment's own {names}", fix)

    own = {_stem(path) for path in around["own_libraries"]}
    # When torch did not get as far as loading them, those that it would have found stand in.
    used = around["searched_libraries"] if case["loaded_libraries"] is None else case["loaded_libraries"]
    inside = {PurePath(path).parent for path in around["own_libraries"]} | set(map(PurePath, around["prefixes"]))
    foreign = [path for path in used if _stem(path) in own and not inside & set(PurePath(path).parents)]
    if foreign:
        folder, names = str(PurePath(foreign[0]).parent), ", ".join(sorted(set(map(_stem, foreign))))
        fix = "module unload cuda, or unset LD_LIBRARY_PATH"
        if folder.startswith("/.singularity.d"):
            fix = "leave out --rocm: the image has its own ROCm libraries, and sees /dev without it"
        yield Finding("host-libraries", "warning", f"{folder} replaces this environment's own {names}", fix)


def _stem(library: str) -> str:
    return PurePath(library).name.partition(".")[0]


def _glibc(case: Case) -> Iterator[Finding]:
    have, needs = case["environment"]["glibc"], case["environment"]["bound_needs"]
    newer = sorted((numbers(need), name) for name, need in needs.items() if have and numbers(need) > numbers(have))
    if newer and "GLIBC_" not in (case["libcuda"] or {}).get("error", ""):  # which is a finding already
        name = newer[-1][1]
        message = f"{name}, bound in from the host, needs glibc {needs[name]}, and this image has {have}"
        yield Finding("glibc-too-old", "warning", message, f"build on a --base with glibc {needs[name]} or newer")


def _shared_caches(case: Case) -> Iterator[Finding]:
    shared = {
        name: cache
        for name, cache in case["environment"]["caches"].items()
        if cache["disk"].startswith(_SHARED_DISKS) and (case.vendor == "AMD" or not name.startswith("MIOPEN"))
    }
    if shared:
        places = ", ".join(f"{cache['path']} ({cache['disk']})" for cache in shared.values())
        fix = "export " + " ".join(f"{name}=/tmp/$USER-$SLURM_JOB_ID/{name.split('_')[0].lower()}" for name in shared)
        yield Finding(
            "shared-cache", "warning", f"parallel jobs can corrupt kernel caches on a shared disk: {places}", fix
        )
