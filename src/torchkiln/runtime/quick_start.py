"""Repeating a `run`, or a `build` with nothing to do, from the cache. Importing the rest of torchkiln takes longer.

An entry holds the command line that starts the image, or what the build printed, with the files that decided it.
This module uses only the standard library.
"""

import hashlib
import json
import os
import signal
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from torchkiln import __version__
from torchkiln.system.watching import State, are_unchanged

_PREFIXES = ("TORCHKILN_", "APPTAINER_", "SINGULARITY_")
_VARIABLES = ("HOME", "PATH", "PWD", "XDG_CACHE_HOME", "HF_HOME", "SLURM_CLUSTER_NAME", "SLURM_CONF")


def start_if_cached(words: Sequence[str]) -> None:
    """Replace this process with the run that these arguments of torchkiln ask for, if nothing has changed since."""
    if words[:1] == ["run"] and "--" in words[:-1] and (entry := _valid_entry(words)):
        replace_this_process([*entry["prefix"], *words[words.index("--") + 1 :]], entry["variables"])


def cached_answer(words: Sequence[str]) -> str:
    """Return what a `build` with these arguments would print, if it is known to have nothing to do."""
    entry = _valid_entry(words) if words[:1] == ["build"] else {}
    return str(entry.get("printed", ""))


def _valid_entry(words: Sequence[str]) -> dict[str, Any]:
    """Return the entry for these arguments, having repeated its notices, or an empty one if something has changed."""
    try:
        with open(_entry_path(words), "rb") as file:
            # The cache may be shared, and an entry says what to run.
            entry: dict[str, Any] = json.load(file) if os.fstat(file.fileno()).st_uid == os.geteuid() else {}
        environ = _environ(entry["names"]) if "names" in entry else _surroundings()
        if entry["environ"] != environ or not are_unchanged(entry["states"]):
            return {}
    except (OSError, ValueError, KeyError):
        return {}
    sys.stderr.writelines(f"{line}\n" for line in entry["notices"])
    return entry


def answer_for(
    words: Sequence[str], printed: str, *, states: Mapping[str, State], notices: Sequence[str]
) -> tuple[str, bytes]:
    """Return the path and the content of a build's entry. It holds for one day, and while no variable changes."""
    entry = {"printed": printed, "states": states, "notices": notices, "environ": _surroundings()}
    return _entry_path(words), json.dumps(entry).encode()


def entry_for(
    words: Sequence[str],
    prefix: Sequence[str],
    variables: Mapping[str, str],
    *,
    states: Mapping[str, State],
    names: Iterable[str],
    notices: Sequence[str],
) -> tuple[str, bytes]:
    """Return an entry's path and content. `states` and `names` are the files and the variables that decided it."""
    names = sorted(names)
    entry = {"prefix": prefix, "variables": variables, "states": states, "names": names, "notices": notices}
    return _entry_path(words), json.dumps(entry | {"environ": _environ(names)}).encode()


def replace_this_process(argv: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    """Hand this process to a program, which then gets its signals directly."""
    sys.stdout.flush()
    sys.stderr.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(argv[0], list(argv), {**os.environ, **variables})


def host_rights() -> list[object]:
    """Return what decides whether this process may start containers: the machine, since its boot, and our rights."""
    with open("/proc/self/status", "rb") as status, open("/proc/sys/kernel/random/boot_id") as boot:
        rights = [line.decode() for line in status if line.startswith((b"Uid", b"CapEff", b"NoNewPrivs", b"Seccomp:"))]
        return [boot.read(), rights, os.readlink("/proc/self/ns/user")]


def _environ(names: Iterable[str]) -> dict[str, str]:
    wanted = {*names, *_VARIABLES}
    return {name: value for name, value in os.environ.items() if name in wanted or name.startswith(_PREFIXES)}


def _surroundings() -> str:
    variables = {name: value for name, value in os.environ.items() if name not in ("_", "SHLVL", "OLDPWD")}
    return hashlib.sha256(json.dumps([time.strftime("%F"), variables], sort_keys=True).encode()).hexdigest()


def _entry_path(words: Sequence[str]) -> str:
    """Return where an entry lies. The settings file is not read yet, so only a variable can move that place."""
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchkiln")
    cache = os.path.expanduser(os.environ.get("TORCHKILN_CACHE") or usual)
    key = [__version__, __file__, os.uname().nodename, host_rights(), os.getcwd(), words[: [*words, "--"].index("--")]]
    return os.path.join(cache, "notes", f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json")
